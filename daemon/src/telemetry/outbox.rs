//! A bounded queue, and the thread that empties it into a file or a server.
//!
//! Whatever cannot be delivered is counted: in the log, in a metric, and to the sink itself.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use metrics::{counter, gauge};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// The thread looks at the queue this often, so that no request pays for waking it.
const PAUSE: Duration = Duration::from_millis(100);
/// After this many looks at an empty queue, it sleeps until it is woken.
const IDLE_LOOKS: u32 = 100;
const RETRY: Duration = Duration::from_secs(1);
/// How long an exit waits for a sink.
const CLOSE_TIME: Duration = Duration::from_secs(2);

pub(super) trait Sink: Send + 'static {
    type Item: Send;
    /// Its name in the log and the metrics.
    const NAME: &str;
    /// The bytes that may wait. An item that finds the queue at this size is lost.
    const CAPACITY: usize;
    /// The most items in one delivery.
    const BATCH: usize;
    /// How often a delivery is tried before it is given up.
    const TRIES: u32;

    /// Delivers all of `items` or none. `lost` others were dropped since the last delivery.
    fn deliver(&mut self, items: &[Self::Item], lost: u64) -> anyhow::Result<()>;
}

pub(super) struct Outbox<S: Sink>(Arc<Shared<S::Item>>);

struct Shared<T> {
    queue: Mutex<Queue<T>>,
    changed: Condvar,
}

struct Queue<T> {
    /// Each with its weight in bytes.
    items: VecDeque<(T, usize)>,
    /// The number and weight of those, and of the ones that are being delivered.
    pending: usize,
    weight: usize,
    lost: u64,
    is_failing: bool,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Awake,
    Asleep,
    Closing,
    Closed,
}

impl<S: Sink> Outbox<S> {
    pub(super) fn start(sink: S) -> Self {
        let (items, phase) = (VecDeque::new(), Phase::Awake);
        let queue = Queue { items, pending: 0, weight: 0, lost: 0, is_failing: false, phase };
        let shared = Arc::new(Shared { queue: queue.into(), changed: Condvar::new() });
        count_lost::<S>(0);
        show_failing::<S>(false);
        let courier = Self(shared.clone());
        thread::spawn(move || courier.serve(sink));
        Self(shared)
    }

    /// Never waits for the sink.
    pub(super) fn push(&self, item: S::Item, weight: usize) {
        let mut queue = self.0.queue.lock();
        if queue.weight >= S::CAPACITY || queue.phase == Phase::Closed {
            queue.lost += 1;
            if queue.lost == 1 {
                tracing::error!(sink = S::NAME, "records are being lost, as the queue is full");
            }
            return count_lost::<S>(1);
        }
        queue.items.push_back((item, weight));
        queue.pending += 1;
        queue.weight += weight;
        if queue.phase == Phase::Asleep {
            queue.phase = Phase::Awake;
            self.0.changed.notify_all();
        }
    }

    /// Whether the sink fails or lags. Half of the queue is then left for work in progress.
    pub(super) fn is_in_trouble(&self) -> bool {
        let queue = self.0.queue.lock();
        queue.is_failing || queue.weight > S::CAPACITY / 2
    }

    pub(super) fn close(&self) {
        let mut queue = self.0.queue.lock();
        queue.phase = Phase::Closing;
        self.0.changed.notify_all();
        self.0.changed.wait_while_for(&mut queue, |it| it.phase != Phase::Closed, CLOSE_TIME);
        let count = queue.pending as u64 + queue.lost;
        if count > 0 {
            tracing::error!(sink = S::NAME, count, "stopping with records undelivered");
        }
    }

    fn serve(&self, mut sink: S) {
        let (mut queue, mut idle_looks) = (self.0.queue.lock(), 0);
        while queue.phase != Phase::Closing {
            if idle_looks >= IDLE_LOOKS {
                queue.phase = Phase::Asleep;
                self.0.changed.wait_while(&mut queue, |it| it.phase == Phase::Asleep);
            }
            self.rest(&mut queue, PAUSE);
            idle_looks = if queue.items.is_empty() { idle_looks + 1 } else { 0 };
            self.empty(&mut queue, &mut sink);
        }
        self.empty(&mut queue, &mut sink);
        queue.phase = Phase::Closed;
        self.0.changed.notify_all();
    }

    fn empty(&self, queue: &mut MutexGuard<Queue<S::Item>>, sink: &mut S) {
        // What comes meanwhile waits for the next look, so that batches stay large.
        let mut waiting = take(&mut queue.items);
        while !waiting.is_empty() {
            let (batch, weights): (Vec<_>, Vec<usize>) =
                waiting.drain(..waiting.len().min(S::BATCH)).unzip();
            if !self.deliver(queue, sink, &batch) {
                queue.lost += batch.len() as u64;
                count_lost::<S>(batch.len() as u64);
            }
            queue.pending -= batch.len();
            queue.weight -= weights.iter().sum::<usize>();
            MutexGuard::unlocked(queue, || drop(batch));
        }
    }

    fn deliver(
        &self,
        queue: &mut MutexGuard<Queue<S::Item>>,
        sink: &mut S,
        batch: &[S::Item],
    ) -> bool {
        for tries in 1.. {
            let lost = queue.lost;
            let delivered = MutexGuard::unlocked(queue, || sink.deliver(batch, lost));
            match (&delivered, queue.is_failing) {
                (Err(why), false) => tracing::error!(sink = S::NAME, "cannot deliver: {why:#}"),
                (Ok(()), true) => tracing::warn!(sink = S::NAME, lost, "delivering again"),
                _ => {}
            }
            queue.is_failing = delivered.is_err();
            show_failing::<S>(queue.is_failing);
            if delivered.is_ok() {
                queue.lost -= lost;
                return true;
            } else if tries >= S::TRIES || queue.phase == Phase::Closing {
                break;
            }
            self.rest(queue, RETRY);
        }
        false
    }

    fn rest(&self, queue: &mut MutexGuard<Queue<S::Item>>, time: Duration) {
        self.0.changed.wait_while_for(queue, |it| it.phase != Phase::Closing, time);
    }
}

fn count_lost<S: Sink>(count: u64) {
    counter!("emberd_sink_lost_total", "sink" => S::NAME).increment(count);
}

fn show_failing<S: Sink>(is_failing: bool) {
    gauge!("emberd_sink_failing", "sink" => S::NAME).set(u8::from(is_failing));
}

#[cfg(test)]
mod tests {
    use emberd_testkit::eventually;

    use super::*;

    /// Stalls while its lock is held.
    #[derive(Default)]
    struct Tray {
        is_broken: bool,
        items: Vec<u32>,
        lost: u64,
    }

    impl Sink for Arc<Mutex<Tray>> {
        type Item = u32;
        const NAME: &str = "test";
        const CAPACITY: usize = 10;
        const BATCH: usize = 3;
        const TRIES: u32 = u32::MAX;

        fn deliver(&mut self, items: &[u32], lost: u64) -> anyhow::Result<()> {
            let mut tray = self.lock();
            anyhow::ensure!(!tray.is_broken);
            tray.items.extend(items);
            tray.lost += lost;
            Ok(())
        }
    }

    #[test]
    fn a_stalled_sink_blocks_nobody_and_learns_what_was_lost() {
        let tray = Arc::new(Mutex::new(Tray::default()));
        let (outbox, stall) = (Outbox::start(tray.clone()), tray.lock());
        (0..25).for_each(|item| outbox.push(item, 1));
        assert!(outbox.is_in_trouble());
        drop(stall);
        eventually("all is delivered", || tray.lock().items.len() == 10);
        assert_eq!(tray.lock().items, (0..10).collect::<Vec<_>>());
        assert_eq!(tray.lock().lost, 15);
    }

    #[test]
    fn what_a_sink_refuses_is_kept_in_order_until_it_works_again() {
        let tray = Arc::new(Mutex::new(Tray { is_broken: true, ..Tray::default() }));
        let outbox = Outbox::start(tray.clone());
        outbox.push(1, 1);
        eventually("the failure shows", || outbox.is_in_trouble());
        outbox.push(2, 1);
        tray.lock().is_broken = false;
        eventually("all is delivered", || tray.lock().items == [1, 2]);
        assert!(!outbox.is_in_trouble());
    }
}
