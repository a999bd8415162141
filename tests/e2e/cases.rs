//! Small programs with their right results, one for each kind of fault that sandboxes are known for.

use std::collections::BTreeSet;

use emberd_testkit::{Daemon, Ran, Rig, in_every_mode};
use serde::Deserialize;

use crate::table::{self, Program};

in_every_mode!(runs_give_the_right_results);

fn runs_give_the_right_results(rig: &Rig) {
    check_runs(rig.shared(), include_str!("cases/runs.toml"));
}

/// Runs every case in a TOML file, and fails with all that went wrong.
pub(crate) fn check_runs(daemon: &Daemon, toml: &str) {
    table::check_all(&table::parse(toml), |_, case: &Case| case.faults(daemon));
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    run: Program,
    #[serde(default)]
    expect: Expected,
    /// Runs it this many times, and no word of the output may come twice.
    distinct: Option<usize>,
}

/// What a result must hold. The status is `ok` unless one is given; other absent keys are free.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Expected {
    status: Option<String>,
    exit_code: Option<u8>,
    stdout: Option<String>,
    stderr: Option<String>,
    stdout_has: Option<String>,
    stdout_lacks: Option<String>,
    stderr_has: Option<String>,
    /// The exact bytes of stdout, as `escape_ascii` shows them.
    stdout_escaped: Option<String>,
    /// The error's name and message.
    error: Option<String>,
    message: Option<String>,
    /// The files that the traceback mentions, in order.
    frames: Option<Vec<String>>,
    /// The names of the returned files, sorted, as `escape_ascii` shows them.
    files: Option<Vec<String>>,
}

impl Case {
    fn faults(&self, daemon: &Daemon) -> Vec<String> {
        let runs = (0..self.distinct.unwrap_or(1)).map(|_| daemon.try_run(self.run.script()));
        let runs: Vec<Ran> = match runs.collect() {
            Ok(runs) => runs,
            Err(failure) => return vec![format!("{failure:?}")],
        };
        let mut faults: Vec<String> =
            runs.iter().filter_map(|ran| self.expect.fault(ran)).collect();
        if let Some(count) = self.distinct {
            let words: Vec<&str> =
                runs.iter().flat_map(|ran| ran.stdout.split_whitespace()).collect();
            if words.iter().collect::<BTreeSet<_>>().len() < words.len().max(count) {
                faults.push(format!("the runs are not distinct: {words:?}"));
            }
        }
        faults
    }
}

impl Expected {
    /// How `ran` differs from this, if it does.
    pub(crate) fn fault(&self, ran: &Ran) -> Option<String> {
        let is =
            |expected: &Option<String>, text: &str| expected.as_ref().is_none_or(|e| e == text);
        let has = |part: &Option<String>, text: &str| part.as_ref().map(|part| text.contains(part));
        let error = ran.outcome.error.as_ref();
        let checks = [
            ("status", self.status.as_deref().unwrap_or("ok") == ran.outcome.status.name()),
            ("exit_code", self.exit_code.is_none_or(|code| code == ran.outcome.exit_code())),
            ("stdout", is(&self.stdout, &ran.stdout)),
            ("stderr", is(&self.stderr, &ran.stderr)),
            ("stdout_has", has(&self.stdout_has, &ran.stdout) != Some(false)),
            ("stdout_lacks", has(&self.stdout_lacks, &ran.stdout) != Some(true)),
            ("stderr_has", has(&self.stderr_has, &ran.stderr) != Some(false)),
            ("stdout_escaped", is(&self.stdout_escaped, &escaped(&ran.output.stdout))),
            ("error", is(&self.error, error.map_or("", |error| &error.name))),
            ("message", is(&self.message, error.map_or("", |error| &error.message))),
            ("frames", self.frames.as_ref().is_none_or(|expected| *expected == frames(ran))),
            ("files", self.files.as_ref().is_none_or(|expected| *expected == file_names(ran))),
        ];
        let wrong: Vec<&str> =
            checks.iter().filter(|(_, holds)| !holds).map(|(key, _)| *key).collect();
        (!wrong.is_empty()).then(|| format!("wrong {wrong:?}: {ran}"))
    }
}

fn escaped(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

fn frames(ran: &Ran) -> Vec<&str> {
    let lines = ran.outcome.error.iter().flat_map(|error| &error.traceback);
    lines.filter_map(|line| line.trim_start().strip_prefix("File \"")?.split('"').next()).collect()
}

fn file_names(ran: &Ran) -> Vec<String> {
    let mut names: Vec<String> = ran.output.files.iter().map(|file| escaped(&file.path)).collect();
    names.sort();
    names
}
