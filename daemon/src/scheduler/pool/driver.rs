//! Runs the machine on tokio: events go in under a lock, and actions come out as messages.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;

use emberd_proto::api::{Failure, PoolStatus};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::machine::{Action, Condition, Event, Id, Machine, Order, Ticket, Time};
use super::metrics::PoolMetrics;
use super::{Lifecycle, Owner, Shape, worker};

/// A sandbox, and which container it is in.
pub(super) type Answer<L> = Result<(Id, <L as Lifecycle>::Sandbox), Failure>;

pub(super) struct Driver<L: Lifecycle> {
    pub(super) profile: String,
    pub(super) lifecycle: L,
    pub(super) metrics: PoolMetrics,
    /// Cancelled once the pool is closed and empty.
    pub(super) finished: CancellationToken,
    /// Kept because a lease may be dropped on any thread.
    runtime: Handle,
    cores: usize,
    epoch: Instant,
    alarm_moved: Notify,
    state: Mutex<State<L>>,
}

struct State<L: Lifecycle> {
    machine: Machine,
    started: HashMap<Id, Started<L::Container>>,
    waiters: HashMap<Ticket, oneshot::Sender<Answer<L>>>,
    last_ticket: Ticket,
    /// When the timer next fires. It only ever moves closer, so most events leave the timer asleep.
    alarm: Option<Time>,
}

/// A started container, and the way to its worker.
struct Started<C> {
    container: Arc<C>,
    orders: mpsc::UnboundedSender<Order>,
}

impl<L: Lifecycle> Driver<L> {
    pub(super) fn spawn(
        profile: String,
        lifecycle: L,
        shape: Shape,
        first: Option<L::Container>,
    ) -> Arc<Self> {
        let mut machine = Machine::new(shape);
        let first = first.map(|container| (machine.admit(), container));
        let driver = Arc::new(Self {
            metrics: PoolMetrics::new(&profile),
            profile,
            lifecycle,
            finished: CancellationToken::new(),
            runtime: Handle::current(),
            cores: shape.parallel_starts,
            epoch: Instant::now(),
            alarm_moved: Notify::new(),
            state: Mutex::new(State {
                machine,
                started: HashMap::new(),
                waiters: HashMap::new(),
                last_ticket: 0,
                alarm: None,
            }),
        });
        match first {
            Some((id, container)) => driver.adopt(id, container),
            None => driver.handle(Event::Tick),
        }
        driver.runtime.spawn(Arc::clone(&driver).keep_time());
        driver
    }

    pub(super) fn handle(self: &Arc<Self>, event: Event) {
        self.step(&mut self.state.lock(), event);
    }

    /// Ends a lease. The machine learns of it in the same step, or it could miscount the spares.
    pub(super) fn take_back(self: &Arc<Self>, id: Id, sandbox: &L::Sandbox, condition: Condition) {
        let mut state = self.state.lock();
        let is_reusable = self.lifecycle.take_back(sandbox, condition != Condition::Untouched);
        let is_retired = condition == Condition::Used && !is_reusable;
        let condition = if is_retired { Condition::Suspect } else { condition };
        self.step(&mut state, Event::Returned(id, condition));
    }

    /// Asks for a container. If one is free, the answer is there when this returns.
    pub(super) fn request(
        self: &Arc<Self>,
        owner: Owner,
        preferred: Option<Id>,
    ) -> (Ticket, oneshot::Receiver<Answer<L>>) {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        state.waiters.insert(ticket, sender);
        let event = match preferred {
            Some(id) => Event::RequestedFrom(ticket, owner, id),
            None => Event::Requested(ticket, owner),
        };
        self.step(&mut state, event);
        (ticket, receiver)
    }

    /// Takes in a container that has started, and gives it a worker.
    pub(super) fn adopt(self: &Arc<Self>, id: Id, container: L::Container) {
        let container = Arc::new(container);
        let (orders, inbox) = mpsc::unbounded_channel();
        self.metrics.started.increment(1);
        let mut state = self.state.lock();
        state.started.insert(id, Started { container: Arc::clone(&container), orders });
        self.step(&mut state, Event::Started(id));
        self.runtime.spawn(worker::keep(Arc::clone(self), id, container, inbox));
    }

    /// Whether a request waits, or every core is making a spare already.
    pub(super) fn is_pressed(&self) -> bool {
        let state = self.state.lock();
        !state.waiters.is_empty() || state.machine.status().recycling as usize >= self.cores.max(2)
    }

    pub(super) fn status(&self) -> PoolStatus {
        PoolStatus { profile: self.profile.clone(), ..self.state.lock().machine.status() }
    }

    fn step(self: &Arc<Self>, state: &mut State<L>, event: Event) {
        match &event {
            Event::Cancelled(ticket) => drop(state.waiters.remove(ticket)),
            Event::Destroyed(id) => drop(state.started.remove(id)),
            _ => {}
        }
        for action in state.machine.handle(self.epoch.elapsed(), event) {
            self.perform(state, action);
        }
        if let Some(deadline) = state.machine.deadline()
            && state.alarm.is_none_or(|alarm| deadline < alarm)
        {
            state.alarm = Some(deadline);
            self.alarm_moved.notify_one();
        }
        self.metrics.show(&state.machine.status());
        if state.machine.is_finished() {
            self.finished.cancel();
        }
    }

    fn perform(self: &Arc<Self>, state: &mut State<L>, action: Action) {
        match action {
            Action::Start(id) => drop(self.runtime.spawn(worker::start(Arc::clone(self), id))),
            // A worker outlives its entry in `started`, unless the runtime itself is going down.
            Action::Order(id, order) => drop(state.started[&id].orders.send(order)),
            Action::Grant(ticket, id) => {
                state.answer(ticket, Ok((id, self.lifecycle.lend(&state.started[&id].container))));
            }
            Action::Refuse(ticket, failure) => {
                self.metrics.refused(failure.kind);
                state.answer(ticket, Err(failure));
            }
        }
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            let alarm = self.state.lock().alarm.and_then(|alarm| self.epoch.checked_add(alarm));
            let rings = async {
                match alarm {
                    Some(alarm) => sleep_until(alarm).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = self.finished.cancelled() => return,
                () = self.alarm_moved.notified() => {}
                () = rings => {
                    let mut state = self.state.lock();
                    state.alarm = None;
                    self.step(&mut state, Event::Tick);
                }
            }
        }
    }
}

impl<L: Lifecycle> State<L> {
    fn answer(&mut self, ticket: Ticket, answer: Answer<L>) {
        // A waiter withdraws its ticket before it drops its receiver, so no answer is lost.
        if let Some(waiter) = self.waiters.remove(&ticket) {
            drop(waiter.send(answer));
        }
    }
}
