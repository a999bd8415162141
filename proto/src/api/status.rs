//! Requests about the daemon and the connection.

use std::time::Duration;

use crate::socket::StopWhen;

records! {
    request GetStatus {}

    /// The connection closes once the daemon has cleaned up.
    record Stop { when: StopWhen }

    /// As [`Stop`], but the sessions are left for the next daemon. `emberd serve` becomes that
    /// daemon, and one that a client started exits.
    record Restart { when: StopWhen }

    record Stopping {}

    request OpenTether {}

    /// Makes this connection the holder of a tether whose daemon has restarted. It is `NotFound` where
    /// no session waits for it.
    request ResumeTether { id: u64 }

    /// Sessions that are made with this tether end when the connection that opened it closes.
    record Tether { id: u64 }

    /// What a daemon is, and what it is doing.
    record DaemonStatus {
        version: String,
        /// Tells one executable from another of the same version.
        build: String,
        pid: u32,
        uptime: Duration,
        auto_started: bool,
        /// `docker`, `podman` or `embedded`.
        runtime: String,
        /// `recycle`, `never` or `share`.
        reuse: String,
        /// What enforces memory and CPU limits, such as `cgroup v2` or `watchdog`.
        limits: String,
        python_version: String,
        /// The effective settings by name, without secrets.
        settings: Vec<(String, String)>,
        pools: Vec<PoolStatus>,
        /// Where it listens for HTTP, as `ADDRESS:PORT`.
        http_address: Option<String>,
        /// How many runs a batch does well to have under way.
        batch_width: u32,
        /// Whether `http_address` speaks HTTPS.
        has_tls: bool,
    }

    /// The containers of one profile.
    #[derive(Default)]
    record PoolStatus {
        profile: String,
        starting: u32,
        /// Thawed, with a spare sandbox waiting.
        ready: u32,
        paused: u32,
        busy: u32,
        recycling: u32,
        /// Requests that wait for a container.
        queued: u32,
        /// Containers started since the daemon did.
        started_total: u64,
    }
}
