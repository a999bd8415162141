//! The ways to run a daemon that the tests cover.

/// A runtime, a `reuse` setting and a user.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// This and the next two use Podman under `scripts/with-podman`.
    DockerRecycle,
    DockerNever,
    DockerShare,
    EmbeddedRecycle,
    EmbeddedNever,
    EmbeddedShare,
    /// The embedded runtime as an ordinary user without cgroups: the watchdog enforces the limits.
    Unprivileged,
}

impl Mode {
    /// The value of `EMBERD_RUNTIME`.
    pub fn runtime(self) -> &'static str {
        match self {
            Self::DockerRecycle | Self::DockerNever | Self::DockerShare => {
                if crate::engine::is_podman() {
                    "podman"
                } else {
                    "docker"
                }
            }
            Self::EmbeddedRecycle
            | Self::EmbeddedNever
            | Self::EmbeddedShare
            | Self::Unprivileged => "embedded",
        }
    }

    /// The value of `EMBERD_REUSE`.
    pub fn reuse(self) -> &'static str {
        match self {
            Self::DockerRecycle | Self::EmbeddedRecycle | Self::Unprivileged => "recycle",
            Self::DockerNever | Self::EmbeddedNever => "never",
            Self::DockerShare | Self::EmbeddedShare => "share",
        }
    }

    pub fn has_engine(self) -> bool {
        self.runtime() != "embedded"
    }

    pub fn recycles(self) -> bool {
        self.reuse() != "never"
    }

    pub fn shares(self) -> bool {
        self.reuse() == "share"
    }
}
