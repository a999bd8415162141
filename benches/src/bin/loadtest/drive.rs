//! Sends requests in a closed loop or at a fixed rate.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::Result;
use emberd_bench::{Samples, Subject};
use serde::Serialize;

/// Connections that carry a fixed rate. Waiting for a free one counts as latency.
const OPEN_CLIENTS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Load {
    /// Each client sends its next request when it has its answer. After `time` they go on to a
    /// multiple of `round` requests, so that each program of a workload has run equally often.
    Closed { clients: usize, time: Duration, round: usize },
    /// Requests are due at even intervals, and their latency counts from when they were due.
    Open { rate: f64, time: Duration },
}

#[derive(Debug, Serialize)]
pub(crate) struct Measured {
    pub(crate) name: String,
    pub(crate) planned_rate: Option<f64>,
    /// Right answers a second.
    pub(crate) rate: f64,
    pub(crate) right: usize,
    pub(crate) wrong: usize,
    pub(crate) first_error: Option<String>,
    pub(crate) p50_ms: f64,
    pub(crate) p99_ms: f64,
    pub(crate) max_ms: f64,
    pub(crate) daemon_peak_bytes: Option<u64>,
}

/// Clients under a load, and all that they have been answered.
pub(crate) struct Clients {
    load: Load,
    subjects: Vec<Subject>,
    answers: Vec<Result<Duration>>,
    elapsed: Duration,
}

impl Clients {
    pub(crate) fn new(load: Load, make: &dyn Fn() -> Result<Subject>) -> Result<Self> {
        let count = if let Load::Closed { clients, .. } = load { clients } else { OPEN_CLIENTS };
        let mut subjects = (0..count).map(|_| make()).collect::<Result<Vec<_>>>()?;
        for subject in &mut subjects {
            subject()?;
        }
        Ok(Self { load, subjects, answers: Vec::new(), elapsed: Duration::ZERO })
    }

    /// Applies the load once more.
    pub(crate) fn send(&mut self) {
        let started = Instant::now();
        self.answers.extend(self.load.send(&mut self.subjects, started));
        self.elapsed += started.elapsed();
    }

    pub(crate) fn measured(self, name: &str) -> Result<Measured> {
        let Self { load, answers, elapsed, .. } = self;
        let first_error =
            answers.iter().find_map(|it| it.as_ref().err()).map(|it| format!("{it:#}"));
        let mut samples = Samples(answers.iter().flatten().copied().collect());
        let right = samples.0.len();
        Ok(Measured {
            name: name.to_owned(),
            planned_rate: if let Load::Open { rate, .. } = load { Some(rate) } else { None },
            rate: f64::from(u32::try_from(right)?) / elapsed.as_secs_f64(),
            right,
            wrong: answers.len() - right,
            first_error,
            p50_ms: samples.percentile(50),
            p99_ms: samples.percentile(99),
            max_ms: samples.percentile(100),
            daemon_peak_bytes: None,
        })
    }
}

impl Load {
    pub(crate) fn closed(clients: usize, time: Duration) -> Self {
        Self::Closed { clients, time, round: 1 }
    }

    pub(crate) fn drive(self, name: &str, make: &dyn Fn() -> Result<Subject>) -> Result<Measured> {
        let mut clients = Clients::new(self, make)?;
        clients.send();
        clients.measured(name)
    }

    fn send(self, subjects: &mut [Subject], started: Instant) -> Vec<Result<Duration>> {
        let (plan, due) = crossbeam_channel::unbounded::<Instant>();
        let sent = &AtomicUsize::new(0);
        thread::scope(|scope| {
            let clients = subjects.iter_mut().map(|subject| {
                let due = due.clone();
                scope.spawn(move || match self {
                    Self::Closed { time, round, .. } => {
                        let one_more = |count: usize| {
                            (!count.is_multiple_of(round) || started.elapsed() < time)
                                .then_some(count + 1)
                        };
                        let may_send = || sent.try_update(Relaxed, Relaxed, one_more).is_ok();
                        std::iter::from_fn(|| may_send().then(&mut *subject)).collect()
                    }
                    Self::Open { .. } => {
                        due.iter().map(|due| subject().map(|_| due.elapsed())).collect::<Vec<_>>()
                    }
                })
            });
            let clients: Vec<_> = clients.collect();
            if let Self::Open { rate, time } = self {
                let offsets = (0..).map(|index| Duration::from_secs_f64(f64::from(index) / rate));
                for due in
                    offsets.take_while(|&offset| offset < time).map(|offset| started + offset)
                {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    plan.send(due).expect("this function holds a receiver");
                }
            }
            drop(plan);
            clients
                .into_iter()
                .flat_map(|client| client.join().expect("a client panicked"))
                .collect()
        })
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, rate, wrong, p50_ms, p99_ms, max_ms, .. } = self;
        let load = if self.planned_rate.is_some() { "fixed rate" } else { "closed loop" };
        write!(formatter, "{name:25} {load:11} {rate:7.1}/s  p50 {p50_ms:7.2}  p99 {p99_ms:7.2}")?;
        write!(formatter, "  max {max_ms:7.2} ms  {wrong} wrong")?;
        if let Some(bytes) = self.daemon_peak_bytes {
            write!(formatter, "  daemon {} MiB", bytes >> 20)?;
        }
        self.first_error.iter().try_for_each(|error| write!(formatter, "\n  {error}"))
    }
}
