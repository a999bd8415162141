//! Formatting, lint and the security scan. Ruff does them in a sandbox of its own, where
//! `check.py` drives it; the program to be checked is only that sandbox's stdin.

mod plan;
mod sandbox;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use emberd_proto::api::{Diagnostic, ErrorInfo, Failure, FailureKind, Outcome, Status};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use self::plan::{Plan, Source};
use self::sandbox::Ruff;
use super::tools::Toolbox;
use super::{Service, validation};
use crate::config::Profile;
use crate::types::Owner;

/// How many reasons a rejection spells out. The diagnostics have them all.
const MOST_REASONS: usize = 20;
const MOST_IMPORTS: usize = 1000;
const LONGEST_IMPORT: usize = 200;

/// What a request asks for, beside its profile's policy.
#[derive(Debug, Clone, Copy)]
pub(super) struct CheckOptions {
    pub(super) format: bool,
    pub(super) lint: bool,
}

/// What the checks made of a program.
#[derive(Debug, Clone, Default)]
pub(super) struct Checked {
    formatted: Option<String>,
    diagnostics: Vec<Diagnostic>,
}

/// The statement by which a session's cells last imported each name.
#[derive(Debug, Default)]
pub(super) struct Imports(Mutex<BTreeMap<String, String>>);

#[derive(Deserialize)]
struct Formatted {
    text: String,
    base64: String,
}

#[derive(Deserialize)]
struct Report {
    /// For each of the plan's passes.
    passes: Vec<Vec<plan::Finding>>,
    #[serde(default)]
    imports: Vec<(String, String)>,
}

impl Service {
    /// Replaces `code` by its formatted form where that is asked for, and checks what will run.
    pub(super) async fn check_script(
        &self,
        owner: &Owner,
        profile: &Profile,
        code: &mut Vec<u8>,
        CheckOptions { format, lint }: CheckOptions,
    ) -> Result<Checked, Failure> {
        let ruff = Ruff { service: self, owner, profile };
        let mut checked = Checked::default();
        if format {
            checked.formatted = Some(ruff.format(code).await?);
        }
        let plan = Plan::new(&profile.policy, lint, Source::Script);
        if !plan.is_empty() {
            checked.diagnostics = ruff.inspect(&plan, json!({"task": "script"}), code).await?.0;
        }
        Ok(checked)
    }

    pub(super) async fn check_cell(
        &self,
        owner: &Owner,
        profile: &Profile,
        code: &str,
        imports: &Imports,
    ) -> Result<Checked, Failure> {
        let plan = Plan::new(&profile.policy, false, Source::Cell);
        if plan.is_empty() {
            return Ok(Checked::default());
        }
        let ruff = Ruff { service: self, owner, profile };
        let order = json!({"task": "cell", "earlier_imports": *imports.0.lock()});
        let (diagnostics, imported) = ruff.inspect(&plan, order, code.as_bytes()).await?;
        if !diagnostics.iter().any(|found| found.denied) {
            imports.remember(imported);
        }
        Ok(Checked { formatted: None, diagnostics })
    }
}

impl Ruff<'_> {
    async fn format(&self, code: &mut Vec<u8>) -> Result<String, Failure> {
        let answer = self.ask(&json!({"task": "format"}), code).await?;
        let Formatted { text, base64 } = answer.map_err(|why| {
            Failure::new(FailureKind::Unprocessable, format!("cannot format the code: {why}"))
        })?;
        *code = BASE64_STANDARD.decode(base64).map_err(Failure::internal)?;
        validation::check_code(code).and(validation::check_code(text.as_bytes()))?;
        Ok(text)
    }

    /// The diagnostics, and what a cell imports.
    async fn inspect(
        &self,
        plan: &Plan,
        mut order: Value,
        code: &[u8],
    ) -> Result<(Vec<Diagnostic>, Vec<(String, String)>), Failure> {
        order["passes"] = plan.options().into();
        order["strict"] = plan.denies().into();
        Ok(match self.ask(&order, code).await? {
            Ok(Report { passes, imports }) => (plan.judge(passes), imports),
            Err(why) => (vec![plan.unchecked(&why)], Vec::new()),
        })
    }
}

impl Imports {
    pub(super) fn copy(&self) -> Self {
        Self(self.0.lock().clone().into())
    }

    pub(super) fn replace_with(&self, other: &Self) {
        *self.0.lock() = other.copy().0.into_inner();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(super) fn known(&self) -> BTreeMap<String, String> {
        self.0.lock().clone()
    }

    pub(super) fn remember(&self, imported: impl IntoIterator<Item = (String, String)>) {
        let mut known = self.0.lock();
        for (name, statement) in imported {
            let has_room = known.len() < MOST_IMPORTS || known.contains_key(&name);
            if has_room && name.len().max(statement.len()) <= LONGEST_IMPORT {
                known.insert(name, statement);
            }
        }
    }
}

impl Checked {
    /// Drops the findings that take a tool's name for an undefined one.
    pub(super) fn knowing(mut self, tools: &Toolbox) -> Self {
        self.diagnostics.retain(|found| !tools.explains(found));
        self
    }

    /// The outcome of a program that may not run.
    pub(super) fn rejection(&self) -> Option<Outcome> {
        let denied = self.diagnostics.iter().filter(|found| found.denied);
        let mut reasons: Vec<String> = denied.map(ToString::to_string).collect();
        if reasons.len() > MOST_REASONS {
            let more = reasons.split_off(MOST_REASONS).len();
            reasons.push(format!("and {more} more"));
        }
        (!reasons.is_empty()).then(|| {
            let message =
                format!("the profile's checks reject this code:\n  {}", reasons.join("\n  "));
            let error = Some(ErrorInfo::new("Rejected", message));
            self.clone().annotate(Outcome { error, ..Outcome::new(Status::Rejected) })
        })
    }

    /// Completes an outcome. Whatever an agent put in these fields is dropped.
    pub(super) fn annotate(self, outcome: Outcome) -> Outcome {
        Outcome { formatted: self.formatted, diagnostics: self.diagnostics, ..outcome }
    }
}
