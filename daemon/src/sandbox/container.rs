//! A running container, as the daemon talks to it. Nothing that comes out of one is trusted.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use emberd_proto::api::{Failure, FailureKind};
use emberd_proto::codec::{self, FrameReader};
use emberd_proto::link::{
    self, FromAgent, Greeting, Link, SandboxId, SetupReply, Side, Spare, ToAgent,
};
use emberd_proto::units::{MIB, Size};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::conversation::{Conversation, Fault};
use crate::egress::{self, Network};
use crate::runtime::{
    CgroupLimits, ContainerHandle, ContainerSpec, Launched, Lifeline, Location, Runtime,
    SandboxCgroups, SandboxLimits, WorkspaceDisk,
};
use crate::telemetry::Incidents;

/// What the container's hard limit adds for the agent, the template and the kernel's own use. The
/// agent holds a sandbox to its exact limit; the hard limit stops one that grows between two samples.
const HEADROOM: u64 = 64 * MIB;
/// Preloads may be large, and the machine slow.
const LOAD_TIME: Duration = Duration::from_mins(5);
/// Lets an answer reach its client, which would otherwise wait for a core while a sandbox is taken apart.
const ANSWER_FIRST: Duration = Duration::from_millis(1);
pub(super) const ORDER_TIME: Duration = Duration::from_mins(1);

pub struct Container {
    pub(super) incidents: Arc<Incidents>,
    handle: Box<dyn ContainerHandle>,
    link: Link<ToAgent, FromAgent>,
    pub(super) lifeline: Option<Lifeline>,
    pub(super) stored: StoredContainer,
    /// Whether it is for the next daemon to destroy.
    pub(super) is_handed_over: AtomicBool,
    /// The sandboxes' own cgroups, where they share the container.
    pub(super) sandbox_cgroups: Option<Arc<SandboxCgroups>>,
    /// `None` where they are unknown.
    hard_limits: Mutex<Option<CgroupLimits>>,
    sandboxes: Mutex<IdleSandboxes>,
}

/// What never changes about a container, and all that the next daemon has to know of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredContainer {
    pub location: Location,
    python_version: String,
    /// The memory that it uses with no sandbox in it, by its agent's account.
    baseline_bytes: u64,
    pub(super) has_freezer: bool,
    /// Whether its sandboxes trust the proxy's authority.
    #[serde(default)]
    pub(super) has_secrets: bool,
    /// What a sandbox may use unless its request says otherwise, with emberd's own processes.
    usual: CgroupLimits,
}

/// The sandboxes that are not lent out.
#[derive(Default)]
struct IdleSandboxes {
    made: SandboxId,
    spares: Vec<SandboxId>,
    used: Vec<SandboxId>,
}

impl Container {
    /// Starts a container, and waits until it has a spare sandbox.
    pub async fn start(runtime: &dyn Runtime, spec: &ContainerSpec) -> Result<Self, Failure> {
        let (folder, bytes) = (runtime.disks_folder(), spec.limits.disk_bytes);
        let disk =
            if spec.has_disk { Some(WorkspaceDisk::create(&folder, bytes).await?) } else { None };
        let cgroups = SandboxCgroups::open(runtime, spec)?;
        let mut spec = spec.clone();
        spec.mounts.extend(spec.network.mount());
        spec.mounts.extend(disk.as_ref().map(WorkspaceDisk::mount));
        spec.mounts.extend(cgroups.iter().flat_map(|cgroups| cgroups.mounts()));
        let started = Self::launch(runtime, &spec, cgroups.clone()).await;
        if let (Err(_), Some(cgroups)) = (&started, cgroups) {
            cgroups.remove_all().await;
        }
        started
    }

    async fn launch(
        runtime: &dyn Runtime,
        spec: &ContainerSpec,
        cgroups: Option<Arc<SandboxCgroups>>,
    ) -> Result<Self, Failure> {
        let hard_memory = spec.container_memory() + HEADROOM;
        let Launched { handle, mut link, lifeline, setup, mut location } =
            runtime.launch(spec, hard_memory).await?;
        let greeting = match greet(&*handle, &mut link, &setup).await {
            Ok(greeting) => greeting,
            Err(failure) => {
                destroy(&*handle).await;
                return Err(with_nesting_hint(failure, runtime, setup.nested));
            }
        };
        let processes = spec.container_processes(setup.nested);
        location.sandbox_cgroups = cgroups.as_deref().cloned();
        let stored = StoredContainer {
            location,
            python_version: greeting.python_version,
            baseline_bytes: greeting.baseline_bytes,
            has_freezer: setup.has_cgroup,
            has_secrets: spec.network.secrets.is_some(),
            usual: CgroupLimits { memory_bytes: spec.memory_bytes, processes },
        };
        let container = Self::new(stored, handle, (link, lifeline), spec.network.clone());
        *container.hard_limits.lock() = Some(CgroupLimits { memory_bytes: hard_memory, processes });
        if let Err(failure) = container.recycle(false).await {
            container.destroy().await;
            return Err(with_nesting_hint(Failure::unavailable(failure), runtime, setup.nested));
        }
        Ok(container)
    }

    /// Begins to serve an agent that is ready for channels.
    pub(super) fn new(
        stored: StoredContainer,
        handle: Box<dyn ContainerHandle>,
        (link, lifeline): (UnixStream, Option<Lifeline>),
        network: Network,
    ) -> Self {
        let (reader, writer) = link.into_split();
        let (link, mut incoming) = Link::spawn(Side::Daemon, reader, writer);
        let sandbox_cgroups = stored.location.sandbox_cgroups.clone().map(Arc::new);
        let incidents = Arc::<Incidents>::default();
        let (shared, member, denials) =
            (sandbox_cgroups.clone(), stored.location.member, incidents.clone());
        tokio::spawn(async move {
            if let Some(cgroups) = shared
                && let Some(channel) = incoming.recv().await
            {
                tokio::spawn(cgroups.admit_runners(member, channel));
            }
            egress::serve(network, incoming, denials);
        });
        let (is_handed_over, hard_limits, sandboxes) = Default::default();
        Self {
            incidents,
            handle,
            link,
            lifeline,
            stored,
            is_handed_over,
            sandbox_cgroups,
            hard_limits,
            sandboxes,
        }
    }

    pub fn python_version(&self) -> &str {
        &self.stored.python_version
    }

    pub(super) fn take_spare(&self) -> SandboxId {
        self.sandboxes.lock().spares.pop().expect("a container is lent only when it has a spare")
    }

    pub(super) fn put_back(&self, sandbox: SandboxId, is_used: bool) {
        let mut sandboxes = self.sandboxes.lock();
        if is_used { &mut sandboxes.used } else { &mut sandboxes.spares }.push(sandbox);
    }

    /// Begins an operation. Its input goes to the sender.
    pub(super) async fn begin(
        &self,
        operation: ToAgent,
    ) -> Result<(link::Sender<ToAgent>, Conversation<'_>), Failure> {
        let (sender, receiver) = self.link.open();
        sender.send(operation).await.map_err(Failure::internal)?;
        Ok((sender, Conversation { receiver, incidents: &self.incidents }))
    }

    /// Has the agent do something that it answers with `done` alone.
    pub(super) async fn order(&self, operation: ToAgent, done: FromAgent) -> Result<(), Failure> {
        let (_sender, mut conversation) = self.begin(operation).await?;
        let fault = match timeout(ORDER_TIME, conversation.next()).await {
            Ok(Ok(answer)) if answer == done => return Ok(()),
            Ok(Ok(_)) => Fault::protocol(),
            Ok(Err(fault)) => fault,
            Err(_) => Fault::silent(),
        };
        Err(Failure::internal(fault.into_message()))
    }

    /// Destroys the used sandboxes, checks that nothing is left of them, and makes a spare.
    /// Warming a spare costs more than it saves, so that is not done where the pool `is_pressed`, nor
    /// in a shared container.
    pub async fn recycle(&self, is_pressed: bool) -> Result<(), Failure> {
        let (used, spare) = {
            let mut idle = self.sandboxes.lock();
            idle.made += 1;
            (std::mem::take(&mut idle.used), idle.spares.is_empty().then_some(idle.made))
        };
        let is_warm = !is_pressed && self.sandbox_cgroups.is_none();
        if is_warm && !used.is_empty() {
            sleep(ANSWER_FIRST).await;
        }
        let prepare = self.order(
            ToAgent::Prepare { used: used.clone(), spare: spare.map(|id| Spare { id, is_warm }) },
            FromAgent::Prepared,
        );
        if let Some(cgroups) = &self.sandbox_cgroups {
            cgroups.replace(&used, spare, prepare).await?;
        } else {
            prepare.await?;
            // What was left running may have tried something after the last answer.
            if self.incidents.is_suspect() {
                return Err(Failure::internal("its last sandbox raised an alert"));
            }
            self.set_limits(SandboxLimits::default()).await?;
        }
        self.sandboxes.lock().spares.extend(spare);
        Ok(())
    }

    /// Destroys the used sandboxes of a shared container that is to get no further ones.
    pub async fn remove_used(&self) -> Result<(), Failure> {
        let Some(cgroups) = &self.sandbox_cgroups else { return Ok(()) };
        let used = std::mem::take(&mut self.sandboxes.lock().used);
        let prepare = ToAgent::Prepare { used: used.clone(), spare: None };
        cgroups.replace(&used, None, self.order(prepare, FromAgent::Prepared)).await
    }

    /// Moves the hard limits to suit its one sandbox. They never go below the profile's own, so that
    /// a request with a smaller limit needs no call to the engine.
    pub(super) async fn set_limits(&self, limits: SandboxLimits) -> Result<(), Failure> {
        // The agent reports the template's size, and must not be able to raise the limit at will.
        let StoredContainer { baseline_bytes, usual, .. } = self.stored;
        let template = baseline_bytes.min(usual.memory_bytes + HEADROOM);
        let wanted = limits.hard(usual, HEADROOM.max(template + HEADROOM / 2));
        if self.hard_limits.lock().replace(wanted) == Some(wanted) {
            return Ok(());
        }
        match self.handle.set_limits(wanted).await {
            Err(error) if self.handle.is_gvisor() => {
                tracing::debug!("gVisor's limits stay as they are: {error:#}");
                self.check_within_profile(limits)
            }
            moved => moved.map_err(|why| Failure::internal(why.context("cannot set the limits"))),
        }
    }

    /// Where the limits cannot move, preloads, checkpoints and stdin share the profile's memory with
    /// the user's code.
    fn check_within_profile(&self, limits: SandboxLimits) -> Result<(), Failure> {
        let (asked, usual) = (Size(limits.memory_bytes), Size(self.stored.usual.memory_bytes));
        if asked.0 <= usual.0 {
            return Ok(());
        }
        let message = format!("gVisor cannot raise the profile's memory from {usual} to {asked}");
        Err(Failure::invalid(message).with_hint("raise `memory` in the profile"))
    }

    pub async fn set_paused(&self, paused: bool) -> Result<(), Failure> {
        self.handle.set_paused(paused).await.map_err(Failure::internal)
    }

    pub(super) async fn update(&self, source: &Path) -> Result<(), Failure> {
        let updated = self.handle.update(source).await;
        updated
            .map_err(|why| Failure::unavailable(why.context("cannot copy packages to the engine")))
    }

    /// Completes when the agent is gone.
    pub async fn died(&self) {
        self.link.ended().await;
    }

    pub(super) async fn ran_out_of_memory(&self) -> bool {
        self.handle.ran_out_of_memory().await
    }

    pub async fn destroy(&self) {
        if self.is_handed_over.load(Relaxed) {
            return;
        }
        // A frozen sandbox would keep its container from ending.
        if let Some(cgroups) = &self.sandbox_cgroups {
            cgroups.remove_all().await;
        }
        destroy(&*self.handle).await;
    }
}

async fn destroy(handle: &dyn ContainerHandle) {
    if let Err(error) = handle.destroy().await {
        tracing::warn!("cannot destroy a container; it will be swept up later: {error:#}");
    }
}

async fn greet(
    handle: &dyn ContainerHandle,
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
        Ok(None) => Failure::invalid(format!("the agent died: {}", handle.stderr().await)),
        Err(_) => Failure::invalid(format!("Python did not load in {} s", LOAD_TIME.as_secs())),
    };
    if handle.ran_out_of_memory().await {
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
