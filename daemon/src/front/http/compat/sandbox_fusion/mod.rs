//! SandboxFusion's contract, as trainers such as verl call it.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use emberd_proto::api::{
    self, Exit, Failure, FailureKind, Limit, Outcome, Script, Status, check_path,
};
use emberd_proto::link::{paths, split_scratch};
use emberd_proto::units::MIB;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::Settings;
use crate::front::http::body::JsonBody;
use crate::front::http::error::{ApiError, Result};
use crate::front::http::requester::Requester;
use crate::front::http::stream;
use crate::front::http::table::{Content, Route};
use crate::front::json::{self, Base64, Text};
use crate::service::Captured;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Other fields, `compile_timeout` among them, are ignored.
#[derive(Deserialize, JsonSchema)]
struct RunCodeRequest {
    code: String,
    language: Option<Language>,
    /// In seconds; 10 by default. Above the ceiling, the ceiling.
    run_timeout: Option<f64>,
    /// -1 for the default. Above the ceiling, the ceiling.
    #[serde(rename = "memory_limit_MB", default, deserialize_with = "json::whole")]
    memory_mb: Option<i64>,
    stdin: Option<String>,
    /// From a path to base64.
    files: Option<BTreeMap<String, Option<String>>>,
    /// The paths of the files to return.
    fetch_files: Option<Vec<String>>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Language {
    Python,
    Pytest,
    Bash,
}

#[derive(Serialize, JsonSchema)]
struct RunCodeResponse {
    status: RunStatus,
    /// The limit that ended the program or cut its output, or emberd's own fault.
    message: String,
    compile_result: (),
    run_result: Option<CommandResult>,
    executor_pod_name: (),
    /// From a path to base64.
    files: BTreeMap<String, Base64>,
}

#[derive(Serialize, JsonSchema)]
enum RunStatus {
    Success,
    Failed,
    SandboxError,
}

#[derive(Serialize, JsonSchema)]
struct CommandResult {
    status: CommandStatus,
    /// In seconds.
    execution_time: f64,
    /// Negative for a signal.
    return_code: Option<i16>,
    stdout: Text,
    stderr: Text,
}

#[derive(Serialize, JsonSchema)]
enum CommandStatus {
    Finished,
    TimeLimitExceeded,
}

pub(super) fn routes() -> Vec<Route> {
    let request = json!({"code": "print(input())", "language": "python", "stdin": "hi\n"});
    let response = json!({
        "status": "Success", "message": "", "compile_result": null,
        "run_result": {
            "status": "Finished", "execution_time": 0.0004, "return_code": 0,
            "stdout": "hi\n", "stderr": "",
        },
        "executor_pod_name": null, "files": {},
    });
    vec![
        Route::new(Method::POST, "/run_code", "run_code", run_code)
            .about("Run a script, as SandboxFusion does")
            .takes(Content::json::<RunCodeRequest>(request))
            .gives(200, Content::json::<RunCodeResponse>(response))
            .refuses(&[504]),
        Route::new(Method::GET, "/v1/ping", "ping", async || Json("pong"))
            .about("See whether the daemon answers, as SandboxFusion's clients do")
            .open()
            .gives(200, Content::json::<String>(json!("pong"))),
    ]
}

async fn run_code(
    Requester { api, service, caller }: Requester,
    JsonBody(request): JsonBody<RunCodeRequest>,
) -> Result<Response> {
    let script = request.into_script(&service.settings())?;
    let failure = match api.run(script).capture(caller.owner()).await {
        Ok((outcome, _)) if outcome.status == Status::Cancelled => {
            Failure::unavailable("the daemon stopped before the program ended")
        }
        Ok((outcome, output)) => {
            return stream::json(caller.owner(), RunCodeResponse::new(&outcome, output)).await;
        }
        Err(failure) => failure,
    };
    match failure.kind {
        FailureKind::Unavailable | FailureKind::Internal => Ok(Json(RunCodeResponse {
            status: RunStatus::SandboxError,
            message: failure.message,
            compile_result: (),
            run_result: None,
            executor_pod_name: (),
            files: BTreeMap::new(),
        })
        .into_response()),
        // verl retries this status, and counts any other as a failed test.
        FailureKind::Busy => {
            Err(ApiError { status: StatusCode::GATEWAY_TIMEOUT, ..failure.into() })
        }
        _ => Err(failure.into()),
    }
}

/// The first part of `path` below the working directory, if that is where it lies.
fn top_name(path: &str) -> Option<&[u8]> {
    let (_, rest) = split_scratch(path).filter(|(folder, _)| *folder == paths::WORKDIR)?;
    check_path(rest.as_bytes()).ok()?.first().copied()
}

impl RunCodeRequest {
    fn into_script(self, settings: &Settings) -> Result<Script, Failure> {
        let (language, usual_name) = match self.language.unwrap_or(Language::Python) {
            Language::Python => (api::Language::Python, "main.py"),
            Language::Pytest => (api::Language::Pytest, "test_main.py"),
            Language::Bash => (api::Language::Bash, "main.sh"),
        };
        let files = self.files.unwrap_or_default();
        let mut fetched = self.fetch_files.unwrap_or_default();
        // A path that cannot be fetched is left out of the answer, as a missing file is.
        fetched.retain(|it| {
            split_scratch(it).is_some_and(|(_, it)| check_path(it.as_bytes()).is_ok())
        });
        // SandboxFusion gives the code a name of its own, so a request may use any for its files.
        let taken: HashSet<_> =
            files.keys().chain(&fetched).filter_map(|it| top_name(it)).collect();
        let mut name = usual_name.to_owned();
        while taken.contains(name.as_bytes()) {
            name.insert(0, '_');
        }
        let timeout = match self.run_timeout {
            Some(asked) => {
                json::seconds("run_timeout", asked.min(settings.max_timeout.as_secs_f64()))?
            }
            None => DEFAULT_TIMEOUT,
        };
        let megabytes = self.memory_mb.and_then(|it| u64::try_from(it).ok()).filter(|&it| it > 0);
        let request = api::RunRequest {
            code: self.code.into(),
            language,
            script_name: Some(name),
            timeout: Some(timeout.min(settings.max_timeout)),
            memory_bytes: megabytes.map(|it| it.saturating_mul(MIB).min(settings.max_memory_bytes)),
            large_stack: true,
            fetch_files: Some(fetched),
            ..api::RunRequest::default()
        };
        let mut script = Script::from(request).stdin(self.stdin.unwrap_or_default());
        for (path, base64) in files.into_iter().filter_map(|(path, it)| Some((path, it?))) {
            let data = json::decode_file(&path, base64)?;
            script = script.file(path, data);
        }
        Ok(script)
    }
}

impl RunCodeResponse {
    fn new(outcome: &Outcome, output: Captured) -> Self {
        let (status, return_code) = match (outcome.status, outcome.exit) {
            (Status::Timeout, _) => (CommandStatus::TimeLimitExceeded, None),
            (_, Some(Exit::Signal(signal))) => (CommandStatus::Finished, Some(-i16::from(signal))),
            _ => (CommandStatus::Finished, Some(outcome.exit_code().into())),
        };
        let limit = outcome.error.iter().filter(|_| outcome.status != Status::Error);
        let mut notes: Vec<_> = limit.map(|error| error.message.clone()).collect();
        let cuts = outcome.limits_hit.iter().filter(|hit| hit.limit == Limit::Output);
        notes.extend(cuts.map(|hit| format!("{hit}, so the middle of the output is cut")));
        let mut files = BTreeMap::new();
        for file in output.files {
            let path = Text(file.path).to_string();
            match file.data {
                Some(data) => drop(files.insert(path, Base64(data))),
                None => {
                    notes.push(format!("{path:?} is left out: the files are over the disk limit"));
                }
            }
        }
        Self {
            status: if return_code == Some(0) { RunStatus::Success } else { RunStatus::Failed },
            message: notes.join("; "),
            compile_result: (),
            run_result: Some(CommandResult {
                status,
                execution_time: outcome.usage.wall.as_secs_f64(),
                return_code,
                stdout: Text(output.stdout),
                stderr: Text(output.stderr),
            }),
            executor_pod_name: (),
            files,
        }
    }
}
