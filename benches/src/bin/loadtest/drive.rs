//! Sends requests in a closed loop or at a fixed rate.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::Result;
use emberd_bench::{Samples, Subject};
use serde::Serialize;

/// Connections that carry a fixed rate. Waiting for a free one counts as latency.
const OPEN_CLIENTS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Load {
    /// Each client sends its next request when it has its answer.
    Closed { clients: usize, time: Duration },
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

impl Load {
    pub(crate) fn drive(self, name: &str, make: &dyn Fn() -> Result<Subject>) -> Result<Measured> {
        let (clients, planned_rate) = match self {
            Self::Closed { clients, .. } => (clients, None),
            Self::Open { rate, .. } => (OPEN_CLIENTS, Some(rate)),
        };
        let mut subjects = (0..clients).map(|_| make()).collect::<Result<Vec<_>>>()?;
        for subject in &mut subjects {
            subject()?;
        }
        let started = Instant::now();
        let answers = self.send(&mut subjects, started);
        let elapsed = started.elapsed();

        let first_error =
            answers.iter().find_map(|it| it.as_ref().err()).map(|it| format!("{it:#}"));
        let mut samples = Samples(answers.iter().flatten().copied().collect());
        let right = samples.0.len();
        Ok(Measured {
            name: name.to_owned(),
            planned_rate,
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

    fn send(self, subjects: &mut [Subject], started: Instant) -> Vec<Result<Duration>> {
        let (plan, due) = crossbeam_channel::unbounded::<Instant>();
        thread::scope(|scope| {
            let clients = subjects.iter_mut().map(|subject| {
                let due = due.clone();
                scope.spawn(move || match self {
                    Self::Closed { time, .. } => {
                        std::iter::from_fn(|| (started.elapsed() < time).then(&mut *subject))
                            .collect()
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
