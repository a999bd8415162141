//! Sessions: sandboxes that are kept across calls, and behave as notebooks. A caller sees only its own.

use std::time::{Duration, SystemTime};

use super::{Outcome, Tool};
use crate::session::State;

records! {
    /// A name that is taken is a `Conflict`. Without one, the daemon makes one up.
    request CreateSession { id: Option<String>, options: SessionOptions }

    request SessionOptions {
        profile: Option<String>,
        /// [`Duration::MAX`] keeps a tethered session for as long as its tether.
        idle_timeout: Option<Duration>,
        memory_bytes: Option<u64>,
        /// The session ends when the connection that holds this tether closes.
        tether: Option<u64>,
        /// Whether a copy of the interpreter is kept from before each cell, to roll back to.
        checkpoint: bool,
        /// Variables for its cells and commands.
        env: Vec<(String, String)>,
        /// Names and values that the daemon only keeps, for whoever lists sessions.
        labels: Vec<(String, String)>,
        /// How long it lasts, however busy it is. [`UpdateSession`] sets another time.
        lifetime: Option<Duration>,
        /// Whether it is suspended after its lifetime, and not ended.
        suspend_at_end: bool,
        /// Whether a request that needs its sandbox resumes it, with a new lifetime.
        resume_on_use: bool,
        /// Whether `/home/user` is a second mount of `/sandbox` and not a link, where that can be.
        /// The working directory can then have that name.
        mount_home: bool,
    }

    /// Changes what is given, and leaves the rest.
    request UpdateSession {
        id: String,
        /// From now.
        lifetime: Option<Duration>,
        /// Whether a running session keeps a lifetime that is longer.
        only_extend: bool,
        /// Suspending ends the requests that it is serving, and freezes its processes. Until it is
        /// resumed, a request that needs its sandbox is a `Conflict`, as is suspending it again.
        suspended: Option<bool>,
        /// Each is set or, without a value, removed.
        labels: Vec<(String, Option<String>)>,
    }

    request MeasureSession { id: String }

    /// One of a session's interpreters. They share its files and limits, and take turns.
    request CellContext {
        /// Empty for the session's own. If that one dies or restarts, the others end too.
        name: String,
        /// Where the interpreter starts, if this cell is its first.
        cwd: String,
    }

    /// Cells that are sent together run in order.
    request Cell {
        /// `None` for a sandbox that is thrown away after this cell.
        session: Option<String>,
        /// How to make the session where there is none of that name. Without it that is `NotFound`.
        /// A session that has ended is `Expired` once, either way.
        create: Option<SessionOptions>,
        code: String,
        timeout: Option<Duration>,
        stdin: Vec<u8>,
        /// Whether what it displays comes only as `Display` events, and not also as text or images.
        outputs_only: bool,
        tools: Vec<Tool>,
        /// How long one call of a tool may wait for its answer.
        tool_timeout: Option<Duration>,
        /// Variables for this cell alone.
        env: Vec<(String, String)>,
        context: Option<CellContext>,
        /// Whether displays also have the data of a table, a chart, a list or a dict as JSON, and a
        /// picture is displayed when it is saved.
        extract_data: bool,
    }

    /// The names that could follow `typed`, a name that may have dots. It waits for a running cell.
    request Complete { id: String, typed: String }

    request ListSessions { include_ended: bool }

    request GetSession { id: String }

    /// Without `force`, a session that is running code is a `Conflict`.
    request RemoveSession { id: String, force: bool }

    /// Ends the running cell, if there is one, as `cancelled`.
    request Interrupt { id: String }

    /// Puts the variables back to before the last cell, and emits a `File` event for each file that
    /// the cell changed. With no checkpoint it is a `Conflict`.
    request Undo { id: String }

    request Install { id: String, packages: Vec<String>, timeout: Option<Duration> }

    /// Here and below, a relative path is within `/sandbox` and follows no link. An absolute one is
    /// as for [`StatPath`](super::StatPath).
    ///
    /// The request's input becomes the file. An input that ends before `size`, or that is cancelled,
    /// leaves any older file as it was.
    request WriteFile { id: String, path: Vec<u8>, size: Option<u64> }

    /// Emits one `File` event and its data.
    request ReadFile { id: String, path: Vec<u8> }

    /// Emits a `File` event, without data, for each file below `folder` or in all of `/sandbox`.
    request ListFiles { id: String, folder: Option<Vec<u8>> }

    request DeleteFile { id: String, path: Vec<u8> }

    /// What a new session of this profile would have.
    request DescribeProfile { profile: Option<String> }

    record CellOutcome {
        outcome: Outcome,
        /// The last expression, as text.
        value: Option<String>,
        state: State,
        /// Whether this call made the session, so that it began empty.
        session_created: bool,
        /// Whether `value` is all that there is to display of it, so that no `Display` was sent.
        is_value_plain: bool,
        /// Why the next cell could not be rolled back, in a session that keeps checkpoints.
        no_checkpoint: Option<String>,
    }

    record Completions { names: Vec<String> }

    record SessionInfo {
        id: String,
        profile: String,
        created_at: SystemTime,
        last_used: SystemTime,
        is_busy: bool,
        is_paused: bool,
        execution_count: u64,
        idle_timeout: Duration,
        memory_bytes: u64,
        /// The CPU time of all its cells.
        cpu: Duration,
        /// Why it ended, if it has.
        ended: Option<String>,
        labels: Vec<(String, String)>,
        /// When its lifetime is over.
        ends_at: Option<SystemTime>,
        is_suspended: bool,
        suspend_at_end: bool,
        resume_on_use: bool,
    }

    /// What a session uses now.
    record Measurement {
        memory_bytes: u64,
        /// In `/sandbox`.
        disk_bytes: u64,
        /// Of its living processes, and the children that they have reaped.
        cpu: Duration,
    }

    /// Oldest first.
    record SessionList { sessions: Vec<SessionInfo> }

    /// What was installed, and whatever the user has to know about it.
    record Installed { message: String }

    record Written { size: u64 }

    /// Whether the list was whole, or cut at the limit.
    record Listed { complete: bool }

    record ProfileInfo {
        name: String,
        python_version: String,
        packages: Vec<String>,
        timeout: Duration,
        max_timeout: Duration,
        idle_timeout: Duration,
        memory_bytes: u64,
        disk_bytes: u64,
        /// The hosts that code may reach.
        network: Vec<String>,
        /// The host's folders that it sees.
        folders: Vec<String>,
        /// Each variable that stands for a secret, with the hosts that it works for.
        secrets: Vec<String>,
    }
}
