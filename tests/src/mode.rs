//! The ways to run a daemon that the tests cover.

/// A runtime, a `reuse` setting and a user.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// This and the next use Podman under `scripts/with-podman`.
    DockerRecycle,
    DockerNever,
    EmbeddedRecycle,
    EmbeddedNever,
    /// The embedded runtime as an ordinary user without cgroups: the watchdog enforces the limits.
    Unprivileged,
}

impl Mode {
    /// The value of `EMBERD_RUNTIME`.
    pub fn runtime(self) -> &'static str {
        match self {
            Self::DockerRecycle | Self::DockerNever if crate::engine::is_podman() => "podman",
            Self::DockerRecycle | Self::DockerNever => "docker",
            Self::EmbeddedRecycle | Self::EmbeddedNever | Self::Unprivileged => "embedded",
        }
    }

    /// The value of `EMBERD_REUSE`.
    pub fn reuse(self) -> &'static str {
        match self {
            Self::DockerRecycle | Self::EmbeddedRecycle | Self::Unprivileged => "recycle",
            Self::DockerNever | Self::EmbeddedNever => "never",
        }
    }

    pub fn has_engine(self) -> bool {
        self.runtime() != "embedded"
    }

    pub fn recycles(self) -> bool {
        self.reuse() == "recycle"
    }
}
