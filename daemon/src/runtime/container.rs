//! A running container, as the daemon talks to it. Nothing that comes out of one is trusted.

use std::sync::Arc;
use std::time::Duration;

use emberd_proto::codec::{self, FrameReader};
use emberd_proto::link::{
    self, FromAgent, Greeting, Link, SandboxId, SetupReply, Side, Spare, ToAgent,
};
use emberd_proto::units::{MIB, Size};
use emberd_proto::{Failure, FailureKind};
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::berths::Berths;
use super::{Blueprint, Bounds, Launched, Room, Runtime, Sandbox, Walls};
use crate::egress;
use crate::telemetry::Incidents;

/// Room inside the walls for the agent, the template and the kernel's own use. The agent holds a
/// sandbox to its exact limit; the walls are what stops one that outruns it.
const HEADROOM: u64 = 64 * MIB;
/// Preloads may be large, and the machine slow.
const LOAD_TIME: Duration = Duration::from_mins(5);
const ORDER_TIME: Duration = Duration::from_mins(1);

/// One operation's messages to and from an agent.
pub type AgentChannel = link::Channel<ToAgent, FromAgent>;

pub struct Container {
    pub incidents: Arc<Incidents>,
    walls: Box<dyn Walls>,
    link: Link<ToAgent, FromAgent>,
    greeting: Greeting,
    pub(super) has_freezer: bool,
    /// The sandboxes' own cgroups, where they share the container.
    pub(super) berths: Option<Arc<Berths>>,
    /// What a sandbox may use unless its request says otherwise, with emberd's own processes.
    usual: Bounds,
    /// What the walls allow at present.
    bounds: Mutex<Bounds>,
    pub(super) stock: Mutex<Stock>,
}

/// The sandboxes that are not lent out.
#[derive(Default)]
pub(super) struct Stock {
    made: SandboxId,
    pub(super) spares: Vec<SandboxId>,
    pub(super) used: Vec<SandboxId>,
}

impl Container {
    /// Starts a container, and waits until it has a spare sandbox.
    pub async fn start(runtime: &dyn Runtime, blueprint: &Blueprint) -> Result<Self, Failure> {
        let berths = Berths::open(runtime, blueprint)?;
        let mut blueprint = blueprint.clone();
        blueprint.mounts.extend(berths.iter().flat_map(|berths| berths.mounts()));
        let started = Self::launch(runtime, &blueprint, berths.clone()).await;
        if let (Err(_), Some(berths)) = (&started, berths) {
            berths.remove_all().await;
        }
        started
    }

    async fn launch(
        runtime: &dyn Runtime,
        blueprint: &Blueprint,
        berths: Option<Arc<Berths>>,
    ) -> Result<Self, Failure> {
        let wall_memory = blueprint.container_memory() + HEADROOM;
        let Launched { walls, mut link, setup, member } =
            runtime.launch(blueprint, wall_memory).await?;
        let greeting = match greet(&*walls, &mut link, &setup).await {
            Ok(greeting) => greeting,
            Err(failure) => {
                destroy(&*walls).await;
                return Err(with_nesting_hint(failure, runtime, setup.nested));
            }
        };
        let (reader, writer) = link.into_split();
        let (link, mut incoming) = Link::spawn(Side::Daemon, reader, writer);
        let (network, doorman) = (blueprint.network.clone(), berths.clone());
        let incidents = Arc::<Incidents>::default();
        let denials = incidents.clone();
        tokio::spawn(async move {
            if let Some(berths) = doorman
                && let Some(channel) = incoming.recv().await
            {
                tokio::spawn(berths.admit_runners(member, channel));
            }
            egress::serve(&network, incoming, denials);
        });
        let processes = blueprint.container_processes(setup.nested);
        let container = Self {
            incidents,
            walls,
            link,
            greeting,
            has_freezer: setup.has_cgroup,
            berths,
            usual: Bounds { memory_bytes: blueprint.memory_bytes, processes },
            bounds: Bounds { memory_bytes: wall_memory, processes }.into(),
            stock: Mutex::default(),
        };
        if let Err(failure) = container.recycle(false).await {
            container.destroy().await;
            return Err(with_nesting_hint(Failure::unavailable(failure), runtime, setup.nested));
        }
        Ok(container)
    }

    pub fn python_version(&self) -> &str {
        &self.greeting.python_version
    }

    /// Takes the sandbox that the last [`Self::recycle`], or the start, has left waiting.
    pub fn lend(self: &Arc<Self>) -> Sandbox {
        let spare = self.stock.lock().spares.pop();
        Sandbox::new(self.clone(), spare.expect("a container is lent only when it has a spare"))
    }

    /// Begins an operation.
    pub async fn begin(&self, operation: ToAgent) -> Result<AgentChannel, Failure> {
        let (sender, receiver) = self.link.open();
        sender.send(operation).await.map_err(Failure::internal)?;
        Ok((sender, receiver))
    }

    /// Has the agent do something that it answers with `done` alone.
    pub(super) async fn order(&self, operation: ToAgent, done: FromAgent) -> Result<(), Failure> {
        let (_sender, mut receiver) = self.begin(operation).await?;
        let answer = async {
            loop {
                match receiver.recv().await {
                    Ok(FromAgent::Forbidden(calls)) => self.incidents.forbidden_calls(&calls),
                    answer => return answer,
                }
            }
        };
        match timeout(ORDER_TIME, answer).await {
            Ok(Ok(answer)) if answer == done => Ok(()),
            Ok(Ok(FromAgent::Failed(failure))) => Err(Failure::internal(failure)),
            Ok(Ok(_)) => Err(Failure::internal("the agent broke the protocol")),
            Ok(Err(error)) => Err(Failure::internal(error)),
            Err(_) => Err(Failure::internal("the agent did not answer in time")),
        }
    }

    /// Destroys the used sandboxes, checks that nothing is left of them, and sees to a spare.
    /// One that a request already waits for is not warmed, nor are those of a shared container.
    pub async fn recycle(&self, is_awaited: bool) -> Result<(), Failure> {
        let (used, spare) = {
            let mut stock = self.stock.lock();
            stock.made += 1;
            (std::mem::take(&mut stock.used), stock.spares.is_empty().then_some(stock.made))
        };
        let is_warm = !is_awaited && self.berths.is_none();
        let prepare = self.order(
            ToAgent::Prepare { used: used.clone(), spare: spare.map(|id| Spare { id, is_warm }) },
            FromAgent::Prepared,
        );
        if let Some(berths) = &self.berths {
            berths.exchange(&used, spare, prepare).await?;
        } else {
            prepare.await?;
            // What was left running may have tried something after the last answer.
            if self.incidents.is_suspect() {
                return Err(Failure::internal("its last sandbox raised an alert"));
            }
            self.move_walls(Room::of(self.usual.memory_bytes)).await?;
        }
        self.stock.lock().spares.extend(spare);
        Ok(())
    }

    /// Gives its one sandbox `room`. That is an engine call, so the walls never close in further than
    /// the profile's own limit.
    pub(super) async fn move_walls(&self, room: Room) -> Result<(), Failure> {
        // The agent's word could otherwise move them anywhere.
        let template = self.greeting.baseline_bytes.min(self.usual.memory_bytes + HEADROOM);
        let wanted = room.bounds(self.usual, HEADROOM.max(template + HEADROOM / 2));
        if std::mem::replace(&mut *self.bounds.lock(), wanted) == wanted {
            return Ok(());
        }
        match self.walls.set_bounds(wanted).await {
            Err(error) if self.walls.is_gvisor() => {
                tracing::debug!("gVisor's limits stay as they are: {error:#}");
                self.fit_within_first_walls(room)
            }
            moved => moved.map_err(|why| Failure::internal(why.context("cannot set the limits"))),
        }
    }

    /// Preloads and checkpoints then share the profile's memory with the user's code.
    fn fit_within_first_walls(&self, room: Room) -> Result<(), Failure> {
        let (asked, usual) = (Size(room.memory_bytes), Size(self.usual.memory_bytes));
        if asked.0 <= usual.0 {
            return Ok(());
        }
        let message = format!("gVisor cannot raise the profile's memory from {usual} to {asked}");
        Err(Failure::invalid(message).with_hint("raise `memory` in the profile"))
    }

    pub async fn set_paused(&self, paused: bool) -> Result<(), Failure> {
        self.walls.set_paused(paused).await.map_err(Failure::internal)
    }

    /// Completes when the agent is gone.
    pub async fn died(&self) {
        self.link.ended().await;
    }

    pub async fn ran_out_of_memory(&self) -> bool {
        self.walls.ran_out_of_memory().await
    }

    pub async fn destroy(&self) {
        // A frozen sandbox would keep its container from ending.
        if let Some(berths) = &self.berths {
            berths.remove_all().await;
        }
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
