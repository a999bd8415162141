//! A running container, as the daemon talks to it. Nothing that comes out of one is trusted.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use emberd_proto::codec::{self, FrameReader};
use emberd_proto::link::{self, FromAgent, Greeting, Link, SandboxId, SetupReply, Side, ToAgent};
use emberd_proto::units::MIB;
use emberd_proto::{Failure, FailureKind};
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::{Blueprint, Bounds, Launched, Runtime, Walls};
use crate::egress;

/// Room inside the walls for the agent, the template and the kernel's own use. The agent holds a
/// sandbox to its exact limit; the walls are what stops one that outruns it.
const HEADROOM: u64 = 64 * MIB;
/// Preloads may be large, and the machine slow.
const LOAD_TIME: Duration = Duration::from_mins(5);
const PREPARE_TIME: Duration = Duration::from_mins(1);

/// One operation's messages to and from an agent.
pub type AgentChannel = link::Channel<ToAgent, FromAgent>;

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

    fn all_memory(self) -> u64 {
        self.memory_bytes << u8::from(self.checkpoints)
    }

    fn extra_processes(self) -> u32 {
        if self.checkpoints { link::CHECKPOINT_PROCESSES } else { 0 }
    }
}

pub struct Container {
    walls: Box<dyn Walls>,
    link: Link<ToAgent, FromAgent>,
    greeting: Greeting,
    has_freezer: bool,
    usual_memory: u64,
    usual_processes: u32,
    /// What the walls allow at present.
    bounds: Mutex<Bounds>,
    sandbox: AtomicU64,
}

impl Container {
    /// Starts a container, and waits until it has a spare sandbox.
    pub async fn start(runtime: &dyn Runtime, blueprint: &Blueprint) -> Result<Self, Failure> {
        let wall_memory = blueprint.memory_bytes + HEADROOM;
        let Launched { walls, mut link, setup } = runtime.launch(blueprint, wall_memory).await?;
        let greeting = match greet(&*walls, &mut link, &setup).await {
            Ok(greeting) => greeting,
            Err(failure) => {
                destroy(&*walls).await;
                return Err(with_nesting_hint(failure, runtime, setup.nested));
            }
        };
        let (reader, writer) = link.into_split();
        let (link, incoming) = Link::spawn(Side::Daemon, reader, writer);
        egress::serve(&blueprint.network, incoming);
        let processes = blueprint.limits.all_processes(setup.nested);
        let container = Self {
            walls,
            link,
            greeting,
            has_freezer: setup.has_cgroup,
            usual_memory: blueprint.memory_bytes,
            usual_processes: processes,
            bounds: Bounds { memory_bytes: wall_memory, processes }.into(),
            sandbox: 0.into(),
        };
        if let Err(failure) = container.prepare(None).await {
            container.destroy().await;
            return Err(with_nesting_hint(Failure::unavailable(failure), runtime, setup.nested));
        }
        Ok(container)
    }

    pub fn python_version(&self) -> &str {
        &self.greeting.python_version
    }

    /// The sandbox that is waiting, or in use.
    pub fn sandbox(&self) -> SandboxId {
        self.sandbox.load(Relaxed)
    }

    /// Begins an operation.
    pub async fn begin(&self, operation: ToAgent) -> Result<AgentChannel, Failure> {
        let (sender, receiver) = self.link.open();
        sender.send(operation).await.map_err(Failure::internal)?;
        Ok((sender, receiver))
    }

    /// Destroys the used sandbox, checks that nothing is left of it, and makes the next.
    pub async fn recycle(&self) -> Result<(), Failure> {
        self.prepare(Some(self.sandbox())).await
    }

    async fn prepare(&self, replacing: Option<SandboxId>) -> Result<(), Failure> {
        let (_sender, mut receiver) = self.begin(ToAgent::Prepare { replacing }).await?;
        match timeout(PREPARE_TIME, receiver.recv()).await {
            Ok(Ok(FromAgent::Spare(id))) => self.sandbox.store(id, Relaxed),
            Ok(Ok(FromAgent::Failed(failure))) => return Err(Failure::internal(failure)),
            Ok(Ok(_)) => return Err(Failure::internal("the agent broke the protocol")),
            Ok(Err(error)) => return Err(Failure::internal(error)),
            Err(_) => return Err(Failure::internal("the agent made no sandbox in time")),
        }
        self.allow(Room::of(self.usual_memory)).await
    }

    /// Mounts one of the store's environments in the sandbox.
    pub async fn attach(&self, name: &str) -> Result<(), Failure> {
        let (_sender, mut receiver) =
            self.begin(ToAgent::Attach(self.sandbox(), name.into())).await?;
        let why = match timeout(PREPARE_TIME, receiver.recv()).await {
            Ok(Ok(FromAgent::Attached)) => return Ok(()),
            Ok(Ok(FromAgent::Failed(failure))) => failure.message,
            _ => "the agent did not answer".to_owned(),
        };
        Err(Failure::internal(format!("cannot attach packages: {why}")))
    }

    /// Moves the walls so that a sandbox has `room`. That is an engine call, so they never close in
    /// further than the profile's own limit.
    pub async fn allow(&self, room: Room) -> Result<(), Failure> {
        // The agent's word could otherwise move them anywhere.
        let template = self.greeting.baseline_bytes.min(self.usual_memory + HEADROOM);
        let headroom = HEADROOM.max(template + HEADROOM / 2);
        let wanted = Bounds {
            memory_bytes: room.all_memory().max(self.usual_memory) + headroom,
            processes: self.usual_processes + room.extra_processes(),
        };
        if std::mem::replace(&mut *self.bounds.lock(), wanted) == wanted {
            return Ok(());
        }
        let moved = self.walls.set_bounds(wanted).await;
        moved.map_err(|error| Failure::internal(error.context("cannot set the limits")))
    }

    pub async fn set_paused(&self, paused: bool) -> Result<(), Failure> {
        self.walls.set_paused(paused).await.map_err(Failure::internal)
    }

    /// Pauses or resumes a container whose sandbox has user code in it.
    pub async fn set_session_paused(&self, paused: bool) -> Result<(), Failure> {
        if self.has_freezer {
            return self.set_paused(paused).await;
        }
        self.begin(ToAgent::SetPaused(self.sandbox(), paused)).await.map(drop)
    }

    /// Completes when the agent is gone.
    pub async fn died(&self) {
        self.link.ended().await;
    }

    pub async fn ran_out_of_memory(&self) -> bool {
        self.walls.ran_out_of_memory().await
    }

    pub async fn destroy(&self) {
        destroy(&*self.walls).await;
    }
}

async fn destroy(walls: &dyn Walls) {
    if let Err(error) = walls.destroy().await {
        tracing::warn!("cannot destroy a container; it will be swept up later: {error:#}");
    }
}

async fn greet(
    walls: &dyn Walls,
    link: &mut UnixStream,
    setup: &link::Setup,
) -> Result<Greeting, Failure> {
    let exchange = async {
        codec::write(link, setup).await.ok()?;
        FrameReader::new(link).next::<SetupReply>().await.ok()?
    };
    let reply = match timeout(LOAD_TIME, exchange).await {
        Ok(Some(Ok(greeting))) => return Ok(greeting),
        Ok(Some(Err(failure))) => failure,
        Ok(None) => Failure::invalid(format!("the agent died: {}", walls.last_words().await)),
        Err(_) => Failure::invalid(format!("Python did not load in {} s", LOAD_TIME.as_secs())),
    };
    if walls.ran_out_of_memory().await {
        let failure = Failure::invalid("the profile's preloads do not fit in its memory limit");
        return Err(failure.with_hint("raise the profile's `memory`"));
    }
    Err(reply)
}

/// A guard that the agent could not set up is, nearly always, a host that forbids namespaces.
fn with_nesting_hint(failure: Failure, runtime: &dyn Runtime, nested: bool) -> Failure {
    if nested && failure.kind == FailureKind::Unavailable {
        return failure.with_hint(runtime.nesting_hint());
    }
    failure
}
