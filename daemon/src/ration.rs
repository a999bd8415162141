//! Something scarce that all callers draw on, and of which none may hold all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::pool::Owner;

/// So many units, of which one owner holds at most three quarters.
pub struct Ration {
    all: Arc<Semaphore>,
    each: usize,
    shares: Mutex<HashMap<Owner, Arc<Semaphore>>>,
}

/// Units that go back when this is dropped.
#[derive(Debug)]
pub struct Portion([OwnedSemaphorePermit; 2]);

impl Ration {
    pub fn new(units: u32) -> Self {
        let units = units as usize;
        Self { all: Semaphore::new(units).into(), each: units * 3 / 4, shares: Mutex::default() }
    }

    /// Waits behind the owner's own requests first, so that they stand in nobody else's way.
    pub async fn take(&self, owner: &Owner, units: u32) -> Portion {
        let new_share = || Semaphore::new(self.each).into();
        let share = self.shares.lock().entry(owner.clone()).or_insert_with(new_share).clone();
        let acquire = async |from: Arc<Semaphore>| {
            from.acquire_many_owned(units).await.expect("it is never closed")
        };
        Portion([acquire(share).await, acquire(self.all.clone()).await])
    }
}

impl Portion {
    /// Gives back all but `units`.
    pub fn shrink_to(&mut self, units: usize) {
        for permit in &mut self.0 {
            drop(permit.split(permit.num_permits().saturating_sub(units)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn an_owner_who_wants_more_than_a_share_holds_up_nobody_else() {
        let (ration, [one, other]) = (Ration::new(4), ["one", "other"].map(|it| Owner(it.into())));
        let mut share = ration.take(&one, 3).now_or_never().unwrap();
        let mut more = pin!(ration.take(&one, 1));
        assert!(more.as_mut().now_or_never().is_none());
        let _rest = ration.take(&other, 1).now_or_never().unwrap();
        assert!(ration.take(&other, 1).now_or_never().is_none());
        share.shrink_to(2);
        assert!(more.now_or_never().is_some());
    }
}
