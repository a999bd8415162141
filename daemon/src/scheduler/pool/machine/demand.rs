//! The rules for requests that wait: who gets which container, and where more come from.

use std::time::Duration;

use emberd_proto::api::{Failure, FailureKind};

use super::slot::{Phase, Slot};
use super::time::Backoff;
use super::{Action, Id, Machine, Order, Reason, Ticket};
use crate::types::Owner;

/// Moving a slot from one owner to another costs a start, so an owner who has a fair share of a
/// full pool waits this long before taking more.
const EVICTION_DELAY: Duration = Duration::from_secs(1);

/// While starts fail, a request still waits for a container whose lease is younger than this.
const WORTH_WAITING_FOR: Duration = Duration::from_secs(10);

/// How the waiting requests and the available containers match up.
#[derive(Default)]
struct Matching {
    claimed: Vec<Id>,
    unclaimed: Vec<Id>,
    /// The containers that it would take to serve the other requests.
    short: usize,
    /// The owners for whom no container is on its way.
    stranded: usize,
}

impl Machine {
    /// Serves the requests that prefer one of their owner's containers. One whose container has no
    /// spare, and is making none, joins the queue.
    pub(super) fn grant_preferred(&mut self) {
        for (ticket, owner, id) in std::mem::take(&mut self.preferring) {
            let own = self.slots.get(&id).filter(|slot| slot.owner.as_ref() == Some(&owner));
            match own.map(|slot| slot.phase) {
                Some(Phase::Ready) if !self.must_give_way(&owner) => self.lend(id, ticket, owner),
                Some(Phase::Recycling) => self.preferring.push((ticket, owner, id)),
                _ => self.queue.push(ticket, owner, self.clock.now),
            }
        }
    }

    /// Hands out the ready containers. Used ones go first, to save the others for any owner.
    pub(super) fn grant(&mut self) {
        if self.queue.len() == 0 {
            return;
        }
        let mut ready = self.select(|slot| slot.phase == Phase::Ready);
        ready.sort_by_key(|id| self.slots[id].owner.is_none());
        for id in ready {
            let owner = self.slots[&id].owner.as_ref().or_else(|| self.neediest());
            let Some(owner) = owner.cloned() else { return };
            if self.queue.has(&owner) && self.must_give_way(&owner) {
                self.retire(id, Reason::Evicted);
            } else if let Some(ticket) = self.queue.pop(&owner, self.clock.now) {
                self.lend(id, ticket, owner);
            }
        }
    }

    fn lend(&mut self, id: Id, ticket: Ticket, owner: Owner) {
        let now = self.clock.now;
        self.slot(id).lease(owner.clone(), now);
        self.latest = Some(owner);
        self.unused_losses = Backoff::default();
        self.actions.push(Action::Grant(ticket, id));
        self.settle(id);
    }

    /// Who gets an unused container: whoever holds fewest, unless another's turn is overdue.
    fn neediest(&self) -> Option<&Owner> {
        let (next, line) = self.queue.lines().next()?;
        if self.clock.since(line.moved) >= EVICTION_DELAY {
            return Some(next);
        }
        let owners = self.queue.lines().take(self.shape.max).map(|(owner, _)| owner);
        owners.min_by_key(|owner| self.share(owner))
    }

    /// Whether `owner`, by reusing its containers, would shut out the owner whose turn it is.
    fn must_give_way(&self, owner: &Owner) -> bool {
        let Some((next, line)) = self.queue.lines().next() else { return false };
        if next == owner || self.free_slots() > 0 {
            return false;
        }
        let opening = self.count(|slot| slot.phase == Phase::Destroying || slot.owner.is_none());
        let coming = self.count(|slot| slot.is_available() && slot.may_serve(next));
        let uneven = coming < line.tickets.len() && self.share(next) + 1 < self.share(owner);
        let overdue = coming == 0 && self.clock.since(line.moved) >= EVICTION_DELAY;
        opening == 0 && (uneven || overdue)
    }

    fn share(&self, owner: &Owner) -> usize {
        self.count(|slot| slot.phase != Phase::Destroying && slot.owner.as_ref() == Some(owner))
    }

    /// Admits `max` requests and `queue` more, so a cold pool takes the same burst as a warm one.
    /// Past that, the owner with the most waiting loses one: none can fill the queue for all.
    pub(super) fn bound_queue(&mut self, newcomer: &Owner) {
        let limit = self.shape.settings.queue;
        let admitted = self.queue.len() + self.leases() as usize;
        if admitted.saturating_sub(self.shape.max + self.shape.overflow) > limit
            && let Some(ticket) = self.queue.shed(newcomer)
        {
            let message = format!("no sandbox is free, and the queue is at its limit of {limit}");
            let failure = Failure::new(FailureKind::Busy, message)
                .with_hint("try again shortly, or send fewer requests at once");
            self.actions.push(Action::Refuse(ticket, failure));
        }
    }

    /// Thaws, starts or frees a slot for a container for each request that still waits.
    pub(super) fn provide(&mut self) {
        if self.queue.len() == 0 {
            return;
        }
        let matching = self.match_supply();
        for &id in &matching.claimed {
            if self.slots[&id].phase == Phase::Paused {
                self.order(id, Order::Thaw);
            }
        }
        match self.start_failure.clone() {
            Some(failure) if self.failed_starts.holds(&self.clock) => {
                self.refuse(&failure, |machine, owner| !machine.has_hope(owner));
            }
            _ => {
                self.evict_idle(&matching);
                self.start(matching.short);
                self.overflow();
            }
        }
    }

    fn overflow(&mut self) {
        let has_room = self.slots.len() < self.shape.max + self.shape.overflow;
        if has_room && self.slots.values().all(|slot| slot.phase == Phase::Leased) {
            let id = self.admit();
            self.actions.push(Action::Start(id));
        }
    }

    fn match_supply(&self) -> Matching {
        let mut available = self.select(Slot::is_available);
        available.sort_by_key(|id| (self.slots[id].phase, self.slots[id].owner.is_none()));
        let mut matching = Matching::default();
        // No more owners than containers can be served at once, however many wait.
        for (owner, line) in self.queue.lines().take(self.shape.max) {
            let wanted = line.tickets.len();
            let usable = available.extract_if(.., |id| self.slots[id].may_serve(owner));
            let mut found = 0;
            for id in usable.take(wanted) {
                found += (self.shape.capacity - self.slots[&id].leases) as usize;
                matching.claimed.push(id);
            }
            matching.short += wanted.saturating_sub(found).div_ceil(self.shape.capacity as usize);
            let coming = |slot: &Slot| slot.owner.as_ref() == Some(owner) && self.is_at_hand(slot);
            if found == 0 && self.count(coming) == 0 {
                matching.stranded += 1;
            }
        }
        Matching { unclaimed: available, ..matching }
    }

    /// Destroys other owners' idle containers, the least recently used first. One that was used
    /// a moment ago goes only for an owner who would otherwise have nothing.
    fn evict_idle(&mut self, matching: &Matching) {
        let mut idle = self.select(Slot::is_idle);
        idle.retain(|id| matching.unclaimed.contains(id));
        let mut free_slots = self.free_slots() + self.count(|slot| slot.phase == Phase::Destroying);
        while free_slots < matching.short.min(self.free_starts())
            && let Some(id) = idle.pop()
            && (free_slots < matching.stranded
                || self.clock.passed(self.slots[&id].used, EVICTION_DELAY))
        {
            self.order(id, Order::Destroy(Reason::Evicted));
            free_slots += 1;
        }
    }

    /// Whether `owner` can expect a container though no new start is tried.
    fn has_hope(&self, owner: &Owner) -> bool {
        self.slots.values().filter(|slot| slot.may_serve(owner)).any(|slot| {
            slot.is_available()
                || (self.will_return(slot) && !self.clock.passed(slot.used, WORTH_WAITING_FOR))
        })
    }

    /// Fails every request of the owners that match.
    pub(super) fn refuse(&mut self, failure: &Failure, whom: impl Fn(&Self, &Owner) -> bool) {
        let lines = self.queue.lines().filter(|(owner, _)| whom(self, owner));
        let tickets: Vec<Ticket> = lines.flat_map(|(_, line)| &line.tickets).copied().collect();
        for ticket in tickets {
            self.queue.remove(ticket);
            self.actions.push(Action::Refuse(ticket, failure.clone()));
        }
    }
}
