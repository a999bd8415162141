//! Measures emberd beside its alternatives, all on one interpreter and in one run.
//!
//! `latency/` holds the criterion benchmarks and the targets, and `loadtest` puts a front under
//! load. `docs/performance.md` has the method and the figures. Both read these variables, in which
//! a relative path starts at the repository:
//!
//! | Variable | Is |
//! |---|---|
//! | `BENCH_PROGRAMS` | `HumanEval.jsonl.gz`, or a file in its format. Without it no real program is measured |
//! | `BENCH_STEP` | 4 takes every fourth of those programs |
//! | `BENCH_EMBERD` | The binary to measure, in place of a `dist` build |
//! | `BENCH_SETTINGS` | Settings for each daemon, such as `EMBERD_POOL_SIZE=8 EMBERD_REUSE=share` |
//! | `BENCH_PYTHON` | The interpreter of the embedded runtime and the baselines |

pub mod baselines;
pub mod commands;
pub mod fronts;
mod peer;
mod samples;
pub mod sdk;
mod setup;
pub mod snippets;
mod workload;

use std::time::{Duration, Instant};

pub use samples::Samples;
pub use setup::{Setup, await_rest};
pub use workload::Workload;

/// Does one request, checks its answer, and returns how long it took.
pub type Subject = Box<dyn FnMut() -> anyhow::Result<Duration> + Send>;

/// The subject that times `request`, whose answer is what the workload's next snippet printed.
fn timed(
    workload: impl Into<Workload>,
    mut request: impl FnMut(&snippets::Snippet) -> anyhow::Result<Vec<u8>> + Send + 'static,
) -> Subject {
    let workload = workload.into();
    Box::new(move || {
        let snippet = workload.next();
        let started = Instant::now();
        let stdout = request(snippet)?;
        let took = started.elapsed();
        snippet.check(&stdout).map(|()| took)
    })
}
