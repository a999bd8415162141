//! A simulated engine and clients around the machine. It keeps its own books, and checks every
//! action against them, so each test that uses it also tests the pool's invariants.

use std::collections::BTreeMap;
use std::time::Duration;

use emberd_proto::api::Failure;

use super::{DESTROY, PAUSE, RECYCLE, START, no_image, owner, secs};
use crate::scheduler::pool::machine::{
    Action, Condition, Event, Id, Machine, Order, Reason, Ticket, Time,
};
use crate::scheduler::pool::{Owner, Shape};

#[derive(Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "kept apart, to catch what must never coincide")]
pub(super) struct Container {
    owner: Option<Owner>,
    uses: u64,
    born: Option<Time>,
    in_call: bool,
    leases: u32,
    spares: u32,
    suspect: bool,
    paused: bool,
    dirty: bool,
    doomed: bool,
}

pub(super) struct World {
    pub(super) machine: Machine,
    pub(super) shape: Shape,
    pub(super) now: Time,
    pub(super) starts_fail: bool,
    pub(super) containers: BTreeMap<Id, Container>,
    pub(super) waiting: BTreeMap<Ticket, Owner>,
    pub(super) leases: BTreeMap<Ticket, Id>,
    pub(super) refusals: BTreeMap<Ticket, Failure>,
    pub(super) log: Vec<(Time, Action)>,
    /// What each call in progress will report, and when.
    reports: BTreeMap<Id, (Time, Event)>,
    last_ticket: Ticket,
}

impl World {
    pub(super) fn cold(shape: Shape) -> Self {
        Self {
            machine: Machine::new(shape),
            shape,
            now: Time::ZERO,
            starts_fail: false,
            containers: BTreeMap::new(),
            waiting: BTreeMap::new(),
            leases: BTreeMap::new(),
            refusals: BTreeMap::new(),
            log: Vec::new(),
            reports: BTreeMap::new(),
            last_ticket: 0,
        }
    }

    /// A pool that has filled and come to rest, with an empty log.
    pub(super) fn warm(shape: Shape) -> Self {
        let mut world = Self::cold(shape);
        world.send(Event::Tick);
        world.pass(secs(5));
        world.log.clear();
        world
    }

    pub(super) fn request(&mut self, name: &str) -> Ticket {
        self.last_ticket += 1;
        self.waiting.insert(self.last_ticket, owner(name));
        self.send(Event::Requested(self.last_ticket, owner(name)));
        self.last_ticket
    }

    pub(super) fn request_from(&mut self, name: &str, container: Id) -> Ticket {
        self.last_ticket += 1;
        self.waiting.insert(self.last_ticket, owner(name));
        self.send(Event::RequestedFrom(self.last_ticket, owner(name), container));
        self.last_ticket
    }

    pub(super) fn cancel(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
        self.send(Event::Cancelled(ticket));
    }

    pub(super) fn release(&mut self, ticket: Ticket) {
        self.give_back(ticket, Condition::Used);
    }

    pub(super) fn give_back(&mut self, ticket: Ticket, condition: Condition) {
        let id = self.leases.remove(&ticket).expect("the request has a container");
        if let Some(container) = self.containers.get_mut(&id) {
            container.leases -= 1;
            container.spares += u32::from(condition == Condition::Untouched);
            container.dirty |= condition != Condition::Untouched;
            container.suspect |= condition == Condition::Suspect;
            container.uses -= u64::from(condition == Condition::Untouched);
            container.owner.take_if(|_| container.uses == 0);
        }
        self.send(Event::Returned(id, condition));
    }

    /// Kills a container, unless it is on its way in or out.
    pub(super) fn kill(&mut self, id: Id) {
        let container = self.containers.get_mut(&id).unwrap();
        if container.born.is_some() && !container.doomed {
            container.doomed = true;
            self.send(Event::Lost(id));
        }
    }

    /// Makes the order that a container is carrying out fail.
    pub(super) fn fail_order(&mut self, id: Id) {
        if let Some((_, report @ Event::Done(_))) = self.reports.get_mut(&id) {
            *report = Event::Failed(id);
            self.containers.get_mut(&id).unwrap().suspect = true;
        }
    }

    /// One whole request. Returns its container, and how long it waited.
    pub(super) fn run(&mut self, name: &str, length: Duration) -> (Id, Duration) {
        let (ticket, began) = (self.request(name), self.now);
        while !self.leases.contains_key(&ticket) {
            assert!(self.step(began + secs(60)), "the request was never served");
        }
        let served = (self.leases[&ticket], self.now.saturating_sub(began));
        self.pass(length);
        self.release(ticket);
        served
    }

    pub(super) fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        for _ in 0..100_000 {
            if !self.step(end) {
                self.now = end;
                return;
            }
        }
        panic!("the pool never comes to rest");
    }

    /// Ready, paused and busy containers.
    pub(super) fn census(&self) -> (u32, u32, u32) {
        let status = self.machine.status();
        (status.ready, status.paused, status.busy)
    }

    pub(super) fn starts(&self) -> Vec<Time> {
        self.log
            .iter()
            .filter(|(_, action)| matches!(action, Action::Start(_)))
            .map(|e| e.0)
            .collect()
    }

    /// Starts, pauses, thaws and destructions so far.
    pub(super) fn engine_calls(&self) -> usize {
        let is_call = |action: &Action| match action {
            Action::Start(_) => true,
            Action::Order(_, order) => *order != Order::Recycle,
            Action::Grant(..) | Action::Refuse(..) => false,
        };
        self.log.iter().filter(|(_, action)| is_call(action)).count()
    }

    pub(super) fn send(&mut self, event: Event) {
        for action in self.machine.handle(self.now, event) {
            self.perform(&action);
            self.log.push((self.now, action));
        }
        assert!(self.containers.len() <= self.shape.max, "above the maximum");
        let starting = self.containers.values().filter(|container| container.born.is_none());
        assert!(starting.count() <= self.shape.parallel_starts, "too many starts at once");
        assert!(self.waiting.len() <= self.shape.max + self.shape.settings.queue, "queue too long");
        assert_eq!(self.machine.status().queued as usize, self.waiting.len(), "a waiter is lost");
        let is_neglected = |it: &Container| it.dirty && !it.in_call;
        assert!(!self.containers.values().any(is_neglected), "a used sandbox lives on");
        assert!(self.machine.deadline().is_none_or(|deadline| deadline > self.now));
    }

    /// Delivers the next report or tick, if one is due by `end`.
    fn step(&mut self, end: Time) -> bool {
        let report = self.reports.iter().map(|(&id, (due, _))| (*due, Some(id))).min();
        let tick = self.machine.deadline().map(|due| (due, None));
        let Some((due, id)) = report.into_iter().chain(tick).min().filter(|next| next.0 <= end)
        else {
            return false;
        };
        self.now = due;
        let event = id.map_or(Event::Tick, |id| self.finish_call(id));
        self.send(event);
        true
    }

    fn finish_call(&mut self, id: Id) -> Event {
        let (_, event) = self.reports.remove(&id).unwrap();
        let container = self.containers.get_mut(&id).unwrap();
        container.in_call = false;
        match event {
            Event::Started(_) => (container.born, container.spares) = (Some(self.now), 1),
            Event::StartFailed(..) | Event::Destroyed(_) => drop(self.containers.remove(&id)),
            _ => {}
        }
        event
    }

    fn perform(&mut self, action: &Action) {
        match *action {
            Action::Start(id) => {
                self.containers.insert(id, Container { in_call: true, ..Container::default() });
                let failed = self.starts_fail.then(|| Event::StartFailed(id, no_image()));
                self.reports.insert(id, (self.now + START, failed.unwrap_or(Event::Started(id))));
            }
            Action::Order(id, order) => self.begin_call(id, order),
            Action::Grant(ticket, id) => self.lend(ticket, id),
            Action::Refuse(ticket, ref failure) => {
                self.waiting.remove(&ticket).expect("only a waiter is refused");
                self.refusals.insert(ticket, failure.clone());
            }
        }
    }

    fn begin_call(&mut self, id: Id, order: Order) {
        let it = self.containers.get_mut(&id).unwrap();
        assert!(it.born.is_some(), "{order:?} before the start");
        let (takes, report) = if let Order::Destroy(reason) = order {
            let is_forced = matches!(reason, Reason::Lost | Reason::Shutdown);
            assert!(it.leases == 0 || is_forced, "{order:?} under a lease");
            assert!(!matches!(self.reports.get(&id), Some((_, Event::Destroyed(_)))), "twice");
            it.doomed = true;
            (DESTROY, Event::Destroyed(id))
        } else {
            let most_leases = if order == Order::Recycle { self.shape.capacity - 1 } else { 0 };
            assert!(!(it.in_call || it.leases > most_leases || it.doomed), "{order:?} for {it:?}");
            // A shared container may have got a spare back unseen.
            let is_shared = self.shape.capacity > 1 && order == Order::Recycle;
            let has_work = it.dirty || it.spares == 0 || is_shared;
            assert_eq!((it.paused, has_work), (order == Order::Thaw, order == Order::Recycle));
            (it.paused, it.dirty, it.spares) = (order == Order::Pause, false, it.spares.max(1));
            (if order == Order::Recycle { RECYCLE } else { PAUSE }, Event::Done(id))
        };
        it.in_call = true;
        self.reports.insert(id, (self.now + takes, report));
    }

    fn lend(&mut self, ticket: Ticket, id: Id) {
        let owner = self.waiting.remove(&ticket).expect("only a waiter is served");
        assert!(self.waiting.range(..ticket).all(|(_, other)| *other != owner), "out of order");
        let it = self.containers.get_mut(&id).unwrap();
        assert!(!(it.in_call || it.suspect || it.paused || it.dirty || it.doomed), "lent {it:?}");
        assert!(it.spares > 0 && it.leases < self.shape.capacity, "lent {it:?}");
        assert_eq!(*it.owner.get_or_insert(owner.clone()), owner, "lent across owners");
        it.leases += 1;
        it.spares -= 1;
        it.uses += 1;
        let settings = self.shape.settings;
        assert!(it.uses <= if self.shape.recycles { settings.max_uses } else { 1 }, "worn out");
        assert!(self.now.saturating_sub(it.born.unwrap()) < settings.max_age, "too old");
        self.leases.insert(ticket, id);
    }
}
