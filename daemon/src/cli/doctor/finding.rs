//! What a check has found, and how a list of such findings is shown.

use std::fmt::{Display, Write};

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    Ok,
    /// It does not apply, or could not be tried.
    Skip,
    /// emberd works, but less well or less safely than it could. For an item of the benchmark, a
    /// deviation with a reason.
    Warn,
    Fail,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct Finding {
    pub(super) check: String,
    pub(super) status: Status,
    pub(super) detail: String,
    pub(super) fix: Option<String>,
}

impl Finding {
    pub(super) fn new(
        check: &str,
        status: Status,
        detail: impl Display,
        fix: Option<String>,
    ) -> Self {
        Self { check: check.to_owned(), status, detail: format!("{detail:#}"), fix }
    }

    pub(super) fn ok(check: &str, detail: impl Display) -> Self {
        Self::new(check, Status::Ok, detail, None)
    }

    pub(super) fn skip(check: &str, detail: impl Display) -> Self {
        Self::new(check, Status::Skip, detail, None)
    }

    pub(super) fn warn(check: &str, detail: impl Display, fix: impl Into<String>) -> Self {
        Self::new(check, Status::Warn, detail, Some(fix.into()))
    }

    pub(super) fn fail(check: &str, detail: impl Display, fix: impl Into<String>) -> Self {
        Self::new(check, Status::Fail, detail, Some(fix.into()))
    }
}

pub(super) fn to_text(findings: &[Finding]) -> Result<String, std::fmt::Error> {
    let width = findings.iter().map(|finding| finding.check.len()).max().unwrap_or(0);
    let mut text = String::new();
    for Finding { check, status, detail, fix } in findings {
        let status = match status {
            Status::Ok => "ok",
            Status::Skip => "skip",
            Status::Warn => "WARN",
            Status::Fail => "FAIL",
        };
        writeln!(text, "{status:4}  {check:width$}  {}", one_line(detail))?;
        if let Some(fix) = fix {
            writeln!(text, "      {:width$}  fix: {}", "", one_line(fix))?;
        }
    }
    Ok(text)
}

/// Some of the text is an engine's or a sandbox's, and must not pass for a finding of its own.
fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
