//! What the machine is told, and what it asks for.

use emberd_proto::api::Failure;

use crate::types::Owner;

/// Names a container. Never reused.
pub(crate) type Id = u64;

/// Names a request. A later request has a greater ticket.
pub(crate) type Ticket = u64;

#[derive(Debug, Clone)]
pub(crate) enum Event {
    Requested(Ticket, Owner),
    /// As `Requested`, but this container is worth a short wait.
    RequestedFrom(Ticket, Owner, Id),
    Cancelled(Ticket),
    /// A lease has ended.
    Returned(Id, Condition),
    Started(Id),
    StartFailed(Id, Failure),
    /// An order to pause, thaw or recycle was carried out.
    Done(Id),
    /// Such an order failed. Sandboxes that are lent out may still be working.
    Failed(Id),
    /// The container died.
    Lost(Id),
    Destroyed(Id),
    /// Only time has passed.
    Tick,
    Close,
}

/// How a container comes back from a lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    /// The request was cancelled before it saw the container.
    Untouched,
    Used,
    /// It is tainted, or out of date, and must not be used again.
    Suspect,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action {
    Start(Id),
    Order(Id, Order),
    Grant(Ticket, Id),
    Refuse(Ticket, Failure),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    Pause,
    Thaw,
    Recycle,
    Destroy(Reason),
}

/// Why a container is destroyed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason {
    /// It has served as many requests as it may.
    Spent,
    Aged,
    Suspect,
    Lost,
    Surplus,
    /// Another owner needs its slot.
    Evicted,
    Shutdown,
}

impl Reason {
    pub(crate) const ALL: [Self; 7] = [
        Self::Spent,
        Self::Aged,
        Self::Suspect,
        Self::Lost,
        Self::Surplus,
        Self::Evicted,
        Self::Shutdown,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Spent => "spent",
            Self::Aged => "aged",
            Self::Suspect => "suspect",
            Self::Lost => "lost",
            Self::Surplus => "surplus",
            Self::Evicted => "evicted",
            Self::Shutdown => "shutdown",
        }
    }
}
