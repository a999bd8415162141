//! emberd's own refusals and faults, and the lines of a batch, which may hold either.

use emberd_proto::api::Failure;
use schemars::JsonSchema;
use serde::Serialize;

use super::RunResult;
use crate::service;

/// A refusal, or a fault of emberd's own. What a program does is never one.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct ErrorBody {
    error: Problem,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
struct Problem {
    /// The kind of error, for programs to act on.
    code: &'static str,
    message: String,
    /// What to do about it, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
    /// The system's name for a file's error, such as `EISDIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    errno: Option<String>,
}

/// One run of a batch: its result, or the error that kept it from having one.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct BatchLine {
    /// The run's position in the batch, from 0.
    index: usize,
    #[serde(flatten)]
    verdict: Verdict,
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(untagged)]
enum Verdict {
    Ran(Box<RunResult>),
    Failed(ErrorBody),
}

impl ErrorBody {
    pub fn new(code: &'static str, message: String) -> Self {
        Self { error: Problem { code, message, hint: None, errno: None } }
    }

    pub fn code_and_message(&self) -> (&'static str, &str) {
        (self.error.code, &self.error.message)
    }

    pub fn errno(&self) -> Option<&str> {
        self.error.errno.as_deref()
    }

    /// The message and the hint, for a client that has one field for both.
    pub fn text(&self) -> String {
        let Problem { message, hint, .. } = &self.error;
        hint.as_ref().map_or_else(|| message.clone(), |hint| format!("{message}; {hint}"))
    }
}

impl From<Failure> for ErrorBody {
    fn from(Failure { kind, message, hint, errno }: Failure) -> Self {
        Self { error: Problem { code: kind.name(), message, hint, errno } }
    }
}

impl BatchLine {
    pub fn new(index: usize, verdict: service::Verdict) -> Self {
        let verdict = match verdict {
            Ok((outcome, output)) => Verdict::Ran(RunResult::new(outcome, output).into()),
            Err(failure) => Verdict::Failed(failure.into()),
        };
        Self { index, verdict }
    }
}
