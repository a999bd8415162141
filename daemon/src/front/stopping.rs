//! Whether the daemon has been told to stop, and how.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Of two that are asked for, the later one here counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    /// It leaves its sessions, and becomes the next daemon.
    Restart,
    /// It leaves its sessions for a daemon that somebody else starts.
    HandOver,
    /// It ends its sessions.
    Stop,
}

#[derive(Debug, Clone, Default)]
pub struct Stopping {
    /// Cancelled once there is an [`Exit`].
    pub token: CancellationToken,
    exit: Arc<Mutex<Option<Exit>>>,
}

impl Stopping {
    pub fn begin(&self, exit: Exit) {
        let mut chosen = self.exit.lock();
        *chosen = chosen.max(Some(exit));
        self.token.cancel();
    }

    pub fn exit(&self) -> Option<Exit> {
        *self.exit.lock()
    }

    pub fn keeps_sessions(&self) -> bool {
        self.exit() != Some(Exit::Stop)
    }
}
