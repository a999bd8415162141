//! One sandbox of a container, as the request that has it sees it.

use std::ops::Deref;
use std::sync::Arc;

use emberd_proto::link::{CHECKPOINT_PROCESSES, FromAgent, SandboxId, ToAgent};
use emberd_proto::{Failure, Limit, Outcome};

use super::{Bounds, Container};

pub struct Sandbox {
    container: Arc<Container>,
    id: SandboxId,
}

/// What one request's sandbox may use.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub memory_bytes: u64,
    /// They have as much memory again, and processes of their own.
    pub checkpoints: bool,
}

impl Room {
    pub fn of(memory_bytes: u64) -> Self {
        Self { memory_bytes, checkpoints: false }
    }

    /// The hard limits around it, which are never below the `usual` ones.
    pub(super) fn bounds(self, usual: Bounds, headroom: u64) -> Bounds {
        let (copies, processes) = if self.checkpoints { (2, CHECKPOINT_PROCESSES) } else { (1, 0) };
        Bounds {
            memory_bytes: usual.memory_bytes.max(self.memory_bytes * copies) + headroom,
            processes: usual.processes + processes,
        }
    }
}

impl Sandbox {
    pub(super) fn new(container: Arc<Container>, id: SandboxId) -> Self {
        Self { container, id }
    }

    pub fn id(&self) -> SandboxId {
        self.id
    }

    /// Whether code ran out of memory in a cgroup that it shares with the agent and the template.
    /// The status does not tell: a cell can run out while it is being cancelled.
    pub fn is_spoiled_by(&self, outcome: &Outcome) -> bool {
        self.berths.is_none() && outcome.limits_hit.iter().any(|hit| hit.limit == Limit::Memory)
    }

    /// Mounts one of the store's environments in it.
    pub async fn attach(&self, name: &str) -> Result<(), Failure> {
        let attached = self.order(ToAgent::Attach(self.id, name.into()), FromAgent::Attached).await;
        attached.map_err(|why| Failure::internal(format!("cannot attach packages: {why}")))
    }

    pub async fn allow(&self, room: Room) -> Result<(), Failure> {
        match &self.berths {
            Some(berths) => berths.allow(self.id, room).map_err(Failure::internal),
            None => self.move_walls(room).await,
        }
    }

    /// Pauses or resumes the user's code.
    pub async fn set_paused(&self, paused: bool) -> Result<(), Failure> {
        if let Some(berths) = &self.berths {
            berths.of(self.id).set_frozen(paused).map_err(Failure::internal)?;
        } else if self.has_freezer {
            return self.container.set_paused(paused).await;
        }
        self.begin(ToAgent::SetPaused(self.id, paused)).await.map(drop)
    }

    /// Ends the user's code without the agent's help, and no neighbour's.
    pub async fn destroy(&self) {
        match &self.berths {
            // What cannot be removed now is tried again when it is given back.
            Some(berths) => _ = berths.of(self.id).remove().await,
            None => self.container.destroy().await,
        }
    }

    /// Leaves it for its container to destroy, or to lend again if nobody has seen it.
    pub fn give_back(&self, is_used: bool) {
        let mut stock = self.stock.lock();
        if is_used { &mut stock.used } else { &mut stock.spares }.push(self.id);
    }
}

impl Deref for Sandbox {
    type Target = Container;

    fn deref(&self) -> &Container {
        &self.container
    }
}
