//! The whole pool, on a fake engine and tokio's paused clock.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use emberd_proto::api::{Failure, FailureKind};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{DESTROY, PAUSE, RECYCLE, START, ms, no_image, owner, secs, shape};
use crate::scheduler::pool::worker::CALL_TIMEOUT;
use crate::scheduler::pool::{Lease, Lifecycle, Pool, Shape};

#[derive(Debug, Clone, Copy)]
enum Fault {
    Fail,
    Hang,
    Panic,
}

#[derive(Default)]
struct Engine {
    last_id: AtomicU32,
    live: Arc<Mutex<Vec<u32>>>,
    /// Each strikes the next call of that name.
    faults: Mutex<BTreeMap<&'static str, Fault>>,
}

#[derive(Default)]
struct Container {
    id: u32,
    dirty: AtomicBool,
    is_tainted: AtomicBool,
    death: CancellationToken,
}

impl Engine {
    fn create(&self) -> Container {
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        self.live.lock().push(id);
        Container { id, ..Container::default() }
    }

    async fn call(&self, name: &str, takes: Duration) -> Result<(), Failure> {
        sleep(takes).await;
        let fault = self.faults.lock().remove(name);
        match fault {
            None => Ok(()),
            Some(Fault::Fail) => Err(no_image()),
            Some(Fault::Hang) => pending().await,
            Some(Fault::Panic) => panic!("a bug in {name}"),
        }
    }
}

#[async_trait]
impl Lifecycle for Engine {
    type Container = Container;
    type Sandbox = Arc<Container>;

    async fn start(&self) -> Result<Container, Failure> {
        self.call("start", START).await.map(|()| self.create())
    }

    async fn pause(&self, _: &Container) -> Result<(), Failure> {
        self.call("pause", PAUSE).await
    }

    async fn thaw(&self, _: &Container) -> Result<(), Failure> {
        self.call("thaw", PAUSE).await
    }

    fn lend(&self, container: &Arc<Container>) -> Arc<Container> {
        container.clone()
    }

    fn take_back(&self, sandbox: &Arc<Container>, _: bool) -> bool {
        !sandbox.is_tainted.load(Relaxed)
    }

    async fn recycle(&self, container: &Container, _: bool) -> Result<(), Failure> {
        self.call("recycle", RECYCLE).await.map(|()| container.dirty.store(false, Relaxed))
    }

    async fn died(&self, container: &Container) {
        container.death.cancelled().await;
    }

    async fn destroy(&self, container: &Container) {
        if self.call("destroy", DESTROY).await.is_ok() {
            self.live.lock().retain(|&id| id != container.id);
        }
    }
}

/// A pool that begins with container 1.
fn pool(shape: Shape) -> Pool<Engine> {
    let engine = Engine::default();
    let first = engine.create();
    Pool::new("test".to_owned(), engine, shape, Some(first))
}

async fn take(pool: &Pool<Engine>) -> Lease<Engine> {
    timeout(secs(100), pool.acquire(owner("a"), None)).await.unwrap().unwrap()
}

fn live(pool: &Pool<Engine>) -> Vec<u32> {
    pool.lifecycle().live.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn a_free_container_is_granted_on_the_first_poll() {
    let pool = pool(shape(1, 1, 1));
    let lease = pool.acquire(owner("a"), None).now_or_never().unwrap().unwrap();
    let status = pool.status();
    assert_eq!(
        (lease.get().id, &*status.profile, status.busy, status.started_total),
        (1, "test", 1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_container_is_reused_unless_it_is_tainted() {
    let pool = pool(shape(1, 1, 1));
    drop(take(&pool).await);
    let lease = take(&pool).await;
    assert_eq!(lease.get().id, 1);
    lease.get().is_tainted.store(true, Relaxed);
    std::thread::spawn(move || drop(lease)).join().unwrap();
    assert_eq!(take(&pool).await.get().id, 2);
    assert_eq!(live(&pool), [2]);
}

#[tokio::test(start_paused = true)]
async fn a_request_cancelled_before_or_after_its_grant_costs_nothing() {
    let pool = pool(shape(1, 1, 1));
    let lease = take(&pool).await;
    assert!(pool.acquire(owner("a"), None).now_or_never().is_none());
    assert_eq!(pool.status().queued, 0);

    let mut request = Box::pin(pool.acquire(owner("a"), None));
    assert!((&mut request).now_or_never().is_none());
    drop(lease);
    sleep(ms(10)).await;
    assert_eq!(pool.status().busy, 1);
    drop(request);
    assert_eq!((pool.status().ready, live(&pool)), (1, vec![1]));
}

#[tokio::test(start_paused = true)]
async fn timers_pause_and_shrink_the_pool() {
    let pool = pool(shape(0, 0, 1));
    sleep(secs(3)).await;
    assert_eq!(pool.status().paused, 1);
    sleep(secs(58)).await;
    assert!(live(&pool).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_fails_hangs_or_panics_costs_only_its_container() {
    for call in ["recycle", "pause", "thaw"] {
        for fault in [Fault::Fail, Fault::Hang, Fault::Panic] {
            let pool = pool(shape(1, 0, 1));
            pool.lifecycle().faults.lock().insert(call, fault);
            drop(take(&pool).await);
            sleep(secs(3)).await;
            assert_eq!(take(&pool).await.get().id, 2, "{call}: {fault:?}");
            assert_eq!(live(&pool), [2]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_that_dies_under_its_lease_is_replaced_at_once() {
    let pool = pool(shape(1, 1, 1));
    let dead = take(&pool).await;
    dead.get().death.cancel();
    let next = take(&pool).await;
    drop(dead);
    assert_eq!((next.get().id, live(&pool), pool.status().busy), (2, vec![2], 1));
}

#[tokio::test(start_paused = true)]
async fn a_start_that_fails_or_panics_is_reported_and_tried_again() {
    for (fault, hint) in [(Fault::Fail, no_image().hint), (Fault::Panic, None)] {
        let pool = Pool::new("test".to_owned(), Engine::default(), shape(1, 1, 1), None);
        pool.lifecycle().faults.lock().insert("start", fault);
        let failure = pool.acquire(owner("a"), None).await.err().unwrap();
        assert_eq!((failure.kind, failure.hint), (FailureKind::Unavailable, hint));
        sleep(secs(1)).await;
        assert_eq!(pool.status().ready, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_fails_waiters_and_destroys_leased_and_starting_containers() {
    let pool = pool(shape(3, 3, 3));
    let lease = take(&pool).await;
    let (waiter, ()) = tokio::join!(biased; pool.acquire(owner("a"), None), pool.shutdown());
    assert_eq!(waiter.err().unwrap().kind, FailureKind::Unavailable);
    assert_eq!((pool.status().started_total, live(&pool)), (3, vec![]));
    drop(lease);
    assert!(pool.acquire(owner("a"), None).await.is_err());
    pool.shutdown().await;
}

#[tokio::test(start_paused = true)]
async fn shutdown_outlasts_a_destroy_that_hangs() {
    let pool = pool(shape(1, 1, 1));
    pool.lifecycle().faults.lock().insert("destroy", Fault::Hang);
    timeout(CALL_TIMEOUT * 2, pool.shutdown()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_dropped_pool_leaves_no_container_and_no_task() {
    let pool = pool(shape(2, 1, 2));
    let live = Arc::clone(&pool.lifecycle().live);
    drop(pool);
    sleep(secs(1)).await;
    assert!(live.lock().is_empty());
    assert_eq!(Arc::strong_count(&live), 1);
}

/// Real threads and a real clock, so that cancellations race with grants.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn impatient_clients_neither_share_nor_leak_a_container() {
    let pool = Arc::new(pool(shape(1, 1, 1)));
    let clients = (0..8).map(|client| {
        let pool = Arc::clone(&pool);
        tokio::spawn(async move {
            for _ in 0..40 {
                if let Ok(lease) = timeout(ms(client), pool.acquire(owner("a"), None)).await {
                    let lease = lease.unwrap();
                    assert!(!lease.get().dirty.swap(true, Relaxed));
                    drop(lease);
                }
            }
        })
    });
    for client in clients.collect::<Vec<_>>() {
        client.await.unwrap();
    }
    assert_eq!(take(&pool).await.get().id, 1);
}
