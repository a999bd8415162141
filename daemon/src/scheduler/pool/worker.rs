//! The tasks that make one container's [`Lifecycle`] calls, and report how each went.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use emberd_proto::api::Failure;
use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout};
use tracing::{debug, error, warn};

use super::Lifecycle;
use super::driver::Driver;
use super::machine::{Event, Id, Order, Reason};

/// Far beyond what a loaded engine takes. It only keeps a hung call from holding a place for ever.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn start<L: Lifecycle>(driver: Arc<Driver<L>>, id: Id) {
    let began = Instant::now();
    match contained(async { driver.lifecycle.start().await }).await.flatten() {
        Ok(container) => {
            let took = began.elapsed();
            debug!(profile = driver.profile, container = id, ?took, "started a container");
            driver.metrics.start_time.record(took);
            driver.adopt(id, container);
        }
        Err(failure) => {
            warn!(profile = driver.profile, error = failure.message, "cannot start a container");
            driver.metrics.failed_starts.increment(1);
            driver.handle(Event::StartFailed(id, failure));
        }
    }
}

/// Looks after a container until it is destroyed.
pub(super) async fn keep<L: Lifecycle>(
    driver: Arc<Driver<L>>,
    id: Id,
    container: Arc<L::Container>,
    orders: UnboundedReceiver<Order>,
) {
    let profile = &driver.profile;
    let reason = tokio::select! {
        biased;
        _ = contained(async { driver.lifecycle.died(&container).await }) => {
            warn!(profile, container = id, error = "it died", "lost a container");
            driver.handle(Event::Lost(id));
            Reason::Lost
        }
        reason = execute_orders(&driver, id, &container, orders) => reason,
    };
    match bounded("destroy", async { driver.lifecycle.destroy(&container).await }).await {
        Ok(()) => debug!(profile, container = id, reason = reason.name(), "destroyed a container"),
        Err(failure) => {
            error!(profile, container = id, error = failure.message, "a container may be left");
        }
    }
    driver.metrics.destroyed(reason);
    driver.handle(Event::Destroyed(id));
}

/// Carries out orders until one says to destroy.
async fn execute_orders<L: Lifecycle>(
    driver: &Arc<Driver<L>>,
    id: Id,
    container: &L::Container,
    mut orders: UnboundedReceiver<Order>,
) -> Reason {
    let Driver { lifecycle, metrics, .. } = &**driver;
    loop {
        let order = orders.recv().await.unwrap_or(Order::Destroy(Reason::Shutdown));
        let began = Instant::now();
        let (name, call, time) = match order {
            Order::Pause => ("pause", lifecycle.pause(container), &metrics.pause_time),
            Order::Thaw => ("thaw", lifecycle.thaw(container), &metrics.thaw_time),
            Order::Recycle => (
                "recycle",
                lifecycle.recycle(container, driver.is_pressed()),
                &metrics.recycle_time,
            ),
            Order::Destroy(reason) => return reason,
        };
        match bounded(name, call).await.flatten() {
            Ok(()) => {
                time.record(began.elapsed());
                driver.handle(Event::Done(id));
            }
            Err(failure) => {
                let error = format!("cannot {name} it: {failure}");
                warn!(profile = driver.profile, container = id, error, "lost a container");
                driver.handle(Event::Failed(id));
            }
        }
    }
}

async fn bounded<T>(name: &str, call: impl Future<Output = T>) -> Result<T, Failure> {
    timeout(CALL_TIMEOUT, contained(call))
        .await
        .map_err(|_| Failure::internal(format!("cannot {name} it within {CALL_TIMEOUT:?}")))?
}

/// Turns a panic into a failure. Otherwise the pool would wait for the call's report for ever.
async fn contained<T>(call: impl Future<Output = T>) -> Result<T, Failure> {
    AssertUnwindSafe(call)
        .catch_unwind()
        .await
        .map_err(|_| Failure::internal("the container runtime panicked"))
}
