//! Takes samples. A subject and its baselines take turns, since a shared machine's speed drifts.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use criterion::{Criterion, SamplingMode};
use emberd_bench::{Samples, Subject};

/// The least time that a baseline gets after each of criterion's samples.
const TURN: Duration = Duration::from_millis(100);

/// What is measured, with an empty label, and then its baselines with theirs.
pub(crate) type Rivals = Vec<(&'static str, Subject)>;

pub(crate) struct Suite {
    /// The first part of the names that are measured next.
    pub(crate) group: &'static str,
    criterion: Criterion,
    filters: Vec<String>,
    /// By `group/name` and label.
    samples: BTreeMap<(String, &'static str), Samples>,
}

impl Suite {
    pub(crate) fn new(filters: Vec<String>) -> Self {
        Self { group: "", criterion: Criterion::default(), filters, samples: BTreeMap::new() }
    }

    /// `None` where the filters leave it out.
    pub(crate) fn id(&self, name: &str) -> Option<String> {
        let id = format!("{}/{name}", self.group);
        (self.filters.is_empty() || self.filters.iter().any(|it| id.contains(it))).then_some(id)
    }

    /// Has criterion sample a subject, with a pause before each request.
    pub(crate) fn sample(
        &mut self,
        name: &str,
        pause: Duration,
        make: impl FnOnce() -> Result<Rivals>,
    ) -> Result<()> {
        let Some(id) = self.id(name) else { return Ok(()) };
        let mut rivals = make()?;
        rivals.iter_mut().try_for_each(|(_, subject)| subject().map(drop))?;
        let mut take = |(label, subject): &mut (&'static str, Subject)| {
            sleep(pause);
            let took = subject().expect("a wrong answer");
            self.samples.entry((id.clone(), label)).or_default().0.push(took);
            took
        };
        let mut group = self.criterion.benchmark_group(self.group);
        group.sampling_mode(SamplingMode::Flat).sample_size(10).nresamples(1001);
        group.warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_secs(1));
        let mut turn_ended = Instant::now();
        group.bench_function(name, |bencher| {
            // Criterion plans by how long `iter_custom` takes, so the baselines go before it.
            if rivals.len() > 1 && turn_ended.elapsed() > TURN / 4 {
                for baseline in &mut rivals[1..] {
                    let began = Instant::now();
                    while began.elapsed() < TURN {
                        take(baseline);
                    }
                }
                turn_ended = Instant::now();
            }
            bencher.iter_custom(|count| (0..count).map(|_| take(&mut rivals[0])).sum());
        });
        group.finish();
        Ok(())
    }

    /// Takes `count` samples of each, for what is too slow for criterion or needs an exact number.
    pub(crate) fn repeat(
        &mut self,
        name: &str,
        count: usize,
        before_each: impl Fn(),
        make: impl FnOnce() -> Result<Rivals>,
    ) -> Result<()> {
        let Some(id) = self.id(name) else { return Ok(()) };
        println!("{id}");
        let mut rivals = make()?;
        for _ in 0..count {
            for (label, subject) in &mut rivals {
                before_each();
                self.samples.entry((id.clone(), label)).or_default().0.push(subject()?);
            }
        }
        Ok(())
    }

    /// Keeps samples that were taken elsewhere.
    pub(crate) fn record(&mut self, name: &str, label: &'static str, samples: Samples) {
        self.samples.insert((format!("{}/{name}", self.group), label), samples);
    }

    /// In milliseconds, where it was measured.
    pub(crate) fn percentile(
        &mut self,
        id: &str,
        label: &'static str,
        percent: usize,
    ) -> Option<f64> {
        Some(self.samples.get_mut(&(id.to_owned(), label))?.percentile(percent))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    pub(crate) fn print(&mut self) {
        println!("\n{:48} {:>7} {:>10} {:>10}", "ms", "samples", "median", "p99");
        for ((id, label), samples) in &mut self.samples {
            let name = if label.is_empty() { id.clone() } else { format!("    {label}") };
            let (median, p99) = (samples.percentile(50), samples.percentile(99));
            println!("{name:48} {:7} {median:10.3} {p99:10.3}", samples.0.len());
        }
    }
}
