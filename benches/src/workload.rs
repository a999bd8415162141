//! The programs that a subject runs in rotation, and real ones from a file.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use serde::Deserialize;

use crate::snippets::Snippet;

/// Clones share their place in the rotation, so several clients run each program equally often.
#[derive(Debug, Clone)]
pub struct Workload {
    snippets: Arc<[Snippet]>,
    taken: Arc<AtomicUsize>,
}

impl Workload {
    pub(crate) fn needs_data(&self) -> bool {
        self.snippets.iter().any(|snippet| snippet.needs_data)
    }

    pub(crate) fn next(&self) -> &Snippet {
        &self.snippets[self.taken.fetch_add(1, Ordering::Relaxed) % self.snippets.len()]
    }
}

impl From<&[Snippet]> for Workload {
    fn from(snippets: &[Snippet]) -> Self {
        Self { snippets: snippets.into(), taken: Arc::default() }
    }
}

impl From<&Snippet> for Workload {
    fn from(snippet: &Snippet) -> Self {
        std::slice::from_ref(snippet).into()
    }
}

/// A line of `HumanEval.jsonl`.
#[derive(Deserialize)]
struct Problem {
    task_id: String,
    prompt: String,
    canonical_solution: String,
    test: String,
    entry_point: String,
}

impl Problem {
    /// The solution and its tests. Its last line shows that they have run and passed.
    fn program(self) -> Snippet {
        let Self { task_id, prompt, canonical_solution, test, entry_point } = self;
        let stdout = format!("{entry_point} passed\n");
        let code = format!(
            "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})\nprint('{entry_point} passed')\n"
        );
        Snippet { name: task_id, code, stdout, needs_data: false }
    }
}

/// The programs of a `.jsonl` or `.jsonl.gz` file of problems.
pub(crate) fn read_programs(path: &Path) -> Result<Vec<Snippet>> {
    let read = || {
        let file = File::open(path)?;
        let is_compressed = path.extension().is_some_and(|it| it == "gz");
        let text: Box<dyn Read> =
            if is_compressed { Box::new(GzDecoder::new(file)) } else { Box::new(file) };
        let problems = serde_json::Deserializer::from_reader(BufReader::new(text)).into_iter();
        let programs: Vec<_> =
            problems.map(|it| it.map(Problem::program)).collect::<Result<_, _>>()?;
        anyhow::ensure!(!programs.is_empty(), "it has none");
        Ok(programs)
    };
    read().with_context(|| format!("cannot read programs from {}", path.display()))
}
