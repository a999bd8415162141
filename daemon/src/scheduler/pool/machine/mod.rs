//! The pool's decisions, as a pure state machine: an event and the time in, actions out.
//!
//! ```text
//!              ┌─ Thawing ◀─ Paused ◀─ Pausing ◀─┐
//!              ▼                                 │
//! Starting ─▶ Ready ─────────────────────────────┤      any but Starting ─▶ Destroying
//!              ▲                                 │
//!              └─── Recycling ◀─── Leased ◀──────┘
//! ```
//!
//! A container whose capacity is above one goes on from Leased to Recycling at once, for its next
//! spare, until it is full.
//!
//! An event only records a fact. Then the same rules run, whatever the event was: those of `demand`
//! for the requests that wait, and those of `upkeep` for the requests to come.

mod demand;
mod protocol;
mod queue;
mod slot;
mod time;
mod upkeep;

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use emberd_proto::api::{Failure, FailureKind, PoolStatus};

pub(super) use self::protocol::{Action, Condition, Event, Id, Order, Reason, Ticket};
use self::queue::Queue;
use self::slot::{Phase, Slot};
pub(super) use self::time::Time;
use self::time::{Backoff, Clock};
use super::{Owner, Shape};

/// A lease this old is assumed to be a session or a long job, whose container will not be back soon.
const LONG_LEASE: Duration = Duration::from_millis(250);

/// With less, containers could expire before they serve, and be replaced without end.
const SHORTEST_MAX_AGE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Machine {
    shape: Shape,
    clock: Clock,
    slots: BTreeMap<Id, Slot>,
    queue: Queue,
    /// Requests that wait for one container's next spare, and are not in the queue. Oldest first.
    preferring: Vec<(Ticket, Owner, Id)>,
    actions: Vec<Action>,
    /// Who was served last, and so is likeliest to come next.
    latest: Option<Owner>,
    /// Why the last start failed, until one succeeds.
    start_failure: Option<Failure>,
    failed_starts: Backoff,
    /// Slows the replacing of containers that start, but are lost before any use.
    unused_losses: Backoff,
    last_id: Id,
    started_total: u64,
    closed: bool,
}

impl Machine {
    pub(super) fn new(mut shape: Shape) -> Self {
        shape.max = shape.max.max(1);
        shape.parallel_starts = shape.parallel_starts.max(1);
        shape.settings.max_age = shape.settings.max_age.max(SHORTEST_MAX_AGE);
        Self {
            shape,
            clock: Clock::default(),
            slots: BTreeMap::new(),
            queue: Queue::default(),
            preferring: Vec::new(),
            actions: Vec::new(),
            latest: None,
            start_failure: None,
            failed_starts: Backoff::default(),
            unused_losses: Backoff::default(),
            last_id: 0,
            started_total: 0,
            closed: false,
        }
    }

    /// Adds a slot for a container that is starting.
    pub(super) fn admit(&mut self) -> Id {
        self.last_id += 1;
        self.slots.insert(self.last_id, Slot::new(Phase::Starting, self.clock.now));
        self.last_id
    }

    pub(super) fn handle(&mut self, now: Time, event: Event) -> Vec<Action> {
        self.clock = Clock::at(now);
        let newcomer = match &event {
            Event::Requested(_, owner) => Some(owner.clone()),
            _ => None,
        };
        self.record(event);
        if self.closed {
            self.wind_down();
        } else {
            self.expire();
            self.grant_preferred();
            self.grant();
            if let Some(newcomer) = newcomer {
                self.bound_queue(&newcomer);
            }
            self.provide();
            self.keep_size();
            self.keep_thawed();
        }
        mem::take(&mut self.actions)
    }

    /// When the machine needs an [`Event::Tick`], unless another event comes first.
    pub(super) fn deadline(&self) -> Option<Time> {
        self.clock.deadline()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.closed && self.slots.is_empty()
    }

    pub(super) fn status(&self) -> PoolStatus {
        let mut status = PoolStatus {
            queued: (self.queue.len() + self.preferring.len()).try_into().unwrap_or(u32::MAX),
            busy: self.leases(),
            started_total: self.started_total,
            ..PoolStatus::default()
        };
        for slot in self.slots.values() {
            match slot.phase {
                Phase::Starting => status.starting += 1,
                Phase::Ready => status.ready += 1,
                Phase::Pausing | Phase::Paused | Phase::Thawing => status.paused += 1,
                Phase::Recycling => status.recycling += 1,
                Phase::Leased | Phase::Destroying => {}
            }
        }
        status
    }

    fn record(&mut self, event: Event) {
        match event {
            Event::Requested(ticket, owner) => self.queue.push(ticket, owner, self.clock.now),
            Event::RequestedFrom(ticket, owner, id) => self.preferring.push((ticket, owner, id)),
            Event::Cancelled(ticket) => {
                self.queue.remove(ticket);
                self.preferring.retain(|(other, ..)| *other != ticket);
            }
            Event::Returned(id, condition) => self.take_back(id, condition),
            Event::Started(id) => {
                self.slots.insert(id, Slot::new(Phase::Ready, self.clock.now));
                self.started_total += 1;
                self.start_failure = None;
                self.failed_starts = Backoff::default();
            }
            Event::StartFailed(id, failure) => {
                self.slots.remove(&id);
                self.start_failure = Some(Failure { kind: FailureKind::Unavailable, ..failure });
                self.failed_starts.strike(&self.clock);
            }
            Event::Done(id) => {
                let slot = self.slot(id);
                slot.phase = match slot.phase {
                    Phase::Pausing => Phase::Paused,
                    Phase::Thawing | Phase::Recycling => Phase::Ready,
                    overtaken => overtaken,
                };
                self.settle(id);
            }
            Event::Failed(id) if self.slots[&id].leases > 0 => {
                self.slot(id).doom = Some(Reason::Lost);
                self.record(Event::Done(id));
            }
            Event::Failed(id) | Event::Lost(id) => self.lose(id),
            Event::Destroyed(id) => drop(self.slots.remove(&id)),
            Event::Tick => {}
            Event::Close => self.closed = true,
        }
    }

    fn take_back(&mut self, id: Id, condition: Condition) {
        // It may have been destroyed under its lease.
        let Some(slot) = self.slots.get_mut(&id) else {
            return;
        };
        slot.used = self.clock.now;
        slot.leases -= 1;
        if condition == Condition::Suspect {
            slot.doom = Some(Reason::Suspect);
        }
        if condition == Condition::Untouched {
            slot.uses -= 1;
            slot.owner.take_if(|_| slot.uses == 0);
            if slot.phase == Phase::Leased {
                slot.phase = Phase::Ready;
            }
        } else {
            slot.has_used_sandbox = true;
        }
        self.settle(id);
    }

    /// Decides what is next for a container whose leases have changed, once it is free to do it.
    fn settle(&mut self, id: Id) {
        let slot = &self.slots[&id];
        if !matches!(slot.phase, Phase::Ready | Phase::Leased) {
            return;
        }
        let retirement = self.retirement(slot).filter(|_| slot.uses > 0);
        let lacks_spare = slot.phase == Phase::Leased && slot.leases < self.shape.capacity;
        match retirement {
            Some(reason) if slot.leases == 0 => self.order(id, Order::Destroy(reason)),
            _ if slot.has_used_sandbox => self.order(id, Order::Recycle),
            None if lacks_spare => self.order(id, Order::Recycle),
            Some(_) => self.slot(id).phase = Phase::Leased,
            None => {}
        }
    }

    /// Destroys a waiting container, once any leases have ended.
    fn retire(&mut self, id: Id, reason: Reason) {
        let slot = self.slot(id);
        if slot.leases == 0 {
            return self.order(id, Order::Destroy(reason));
        }
        (slot.phase, slot.doom) = (Phase::Leased, Some(reason));
    }

    fn lose(&mut self, id: Id) {
        let slot = &self.slots[&id];
        if slot.phase != Phase::Destroying {
            if slot.uses == 0 {
                self.unused_losses.strike(&self.clock);
            }
            self.order(id, Order::Destroy(Reason::Lost));
        }
    }

    /// A container that is starting is destroyed once it has started.
    fn wind_down(&mut self) {
        for (ticket, owner, _) in mem::take(&mut self.preferring) {
            self.queue.push(ticket, owner, self.clock.now);
        }
        self.refuse(&Failure::unavailable("the daemon is stopping"), |_, _| true);
        for id in self.select(|slot| !matches!(slot.phase, Phase::Starting | Phase::Destroying)) {
            self.order(id, Order::Destroy(Reason::Shutdown));
        }
    }

    /// Why a container that has been leased will serve no further request, if it will not.
    fn retirement(&self, slot: &Slot) -> Option<Reason> {
        if slot.doom.is_some() {
            slot.doom
        } else if !self.shape.recycles || slot.uses >= self.shape.settings.max_uses {
            Some(Reason::Spent)
        } else {
            (self.clock.since(slot.born) >= self.shape.settings.max_age).then_some(Reason::Aged)
        }
    }

    /// Whether a container is leased, to be recycled afterwards.
    fn will_return(&self, slot: &Slot) -> bool {
        slot.phase == Phase::Leased && self.retirement(slot).is_none()
    }

    /// Whether a container is available, or can be expected back from its lease at any moment.
    fn is_at_hand(&self, slot: &Slot) -> bool {
        slot.is_available() || (self.will_return(slot) && !self.clock.passed(slot.used, LONG_LEASE))
    }

    /// Starts up to `wanted` containers. After a failure it tries one at a time.
    fn start(&mut self, wanted: usize) {
        if wanted == 0 || self.failed_starts.holds(&self.clock) {
            return;
        }
        for _ in 0..wanted.min(self.free_slots()).min(self.free_starts()) {
            let id = self.admit();
            self.actions.push(Action::Start(id));
        }
    }

    fn leases(&self) -> u32 {
        let living = self.slots.values().filter(|slot| slot.phase != Phase::Destroying);
        living.map(|slot| slot.leases).sum()
    }

    fn free_slots(&self) -> usize {
        self.shape.max.saturating_sub(self.slots.len())
    }

    fn free_starts(&self) -> usize {
        let parallel = if self.start_failure.is_some() { 1 } else { self.shape.parallel_starts };
        parallel.saturating_sub(self.count(|slot| slot.phase == Phase::Starting))
    }

    fn order(&mut self, id: Id, order: Order) {
        let slot = self.slot(id);
        slot.has_used_sandbox = false;
        slot.phase = match order {
            Order::Pause => Phase::Pausing,
            Order::Thaw => Phase::Thawing,
            Order::Recycle => Phase::Recycling,
            Order::Destroy(_) => Phase::Destroying,
        };
        self.actions.push(Action::Order(id, order));
    }

    fn slot(&mut self, id: Id) -> &mut Slot {
        self.slots.get_mut(&id).expect("a container keeps its slot until it is destroyed")
    }

    fn count(&self, wanted: impl Fn(&Slot) -> bool) -> usize {
        self.slots.values().filter(|slot| wanted(slot)).count()
    }

    /// The containers that match, the most recently used first.
    fn select(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<Id> {
        let mut ids: Vec<Id> =
            self.slots.iter().filter(|(_, slot)| wanted(slot)).map(|(&id, _)| id).collect();
        ids.sort_by_key(|id| std::cmp::Reverse(self.slots[id].used));
        ids
    }
}
