//! SandboxFusion's contract, as trainers such as verl call it.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::http::{Method, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use emberd_proto::units::MIB;
use emberd_proto::{Failure, FailureKind, Outcome, Output, Script, Status, check_path};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Asker;
use crate::config::Settings;
use crate::front::http::body::JsonBody;
use crate::front::http::error::{ApiError, Result};
use crate::front::http::table::{Content, Route};
use crate::json;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Other fields, `compile_timeout` among them, are ignored.
#[derive(Deserialize, JsonSchema)]
struct RunCodeRequest {
    code: String,
    language: Option<Language>,
    /// In seconds; 10 by default.
    run_timeout: Option<f64>,
    /// -1 for the default. Above the ceiling, the ceiling.
    #[serde(rename = "memory_limit_MB")]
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
}

#[derive(Serialize, JsonSchema)]
struct RunCodeResponse {
    status: RunStatus,
    /// The limit that ended the program, or emberd's own fault.
    message: String,
    compile_result: (),
    run_result: Option<CommandResult>,
    executor_pod_name: (),
    /// From a path to base64.
    files: BTreeMap<String, String>,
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
    return_code: Option<u8>,
    stdout: String,
    stderr: String,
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
    Asker { service, caller }: Asker,
    JsonBody(request): JsonBody<RunCodeRequest>,
) -> Result<Json<RunCodeResponse>> {
    let (script, wanted) = request.into_script(&service.settings())?;
    let failure = match service.start_run(caller, script).collect().await {
        Ok((outcome, _)) if outcome.status == Status::Cancelled => {
            Failure::unavailable("the daemon stopped before the program ended")
        }
        Ok((outcome, output)) => return Ok(Json(RunCodeResponse::new(&outcome, output, wanted))),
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
        })),
        // verl retries this status, and counts any other as a failed test.
        FailureKind::Busy => {
            Err(ApiError { status: StatusCode::GATEWAY_TIMEOUT, ..failure.into() })
        }
        _ => Err(failure.into()),
    }
}

/// The files to return, by their plain paths: the name that was used for each, and what it holds.
/// A run reports only what it changed, so each starts with what was sent for it.
type Wanted = BTreeMap<Vec<u8>, (String, Option<Vec<u8>>)>;

fn plain(path: &[u8]) -> Vec<u8> {
    check_path(path).unwrap_or_default().join(&b'/')
}

impl RunCodeRequest {
    fn into_script(self, settings: &Settings) -> Result<(Script, Wanted), Failure> {
        let (None | Some(Language::Python)) = self.language;
        let fetched = self.fetch_files.into_iter().flatten();
        let mut wanted: Wanted = fetched.map(|it| (plain(it.as_bytes()), (it, None))).collect();
        let mut script = Script::new(self.code).stdin(self.stdin.unwrap_or_default());
        for (path, base64) in self.files.into_iter().flatten() {
            let Some(base64) = base64 else { continue };
            let data = json::file_data(&path, &base64)?;
            script = script.file(&path, &data);
            wanted.entry(plain(path.as_bytes())).and_modify(|(_, held)| *held = Some(data));
        }
        let timeout = self.run_timeout.map(|it| json::seconds("run_timeout", it)).transpose()?;
        let megabytes = self.memory_mb.and_then(|it| u64::try_from(it).ok()).filter(|&it| it > 0);
        script.request.timeout = timeout.or(Some(DEFAULT_TIMEOUT.min(settings.max_timeout)));
        script.request.memory_bytes =
            megabytes.map(|it| it.saturating_mul(MIB).min(settings.max_memory_bytes));
        script.request.omit_file_data = wanted.is_empty();
        Ok((script, wanted))
    }
}

impl RunCodeResponse {
    fn new(outcome: &Outcome, output: Output, mut wanted: Wanted) -> Self {
        let (status, return_code) = match outcome.status {
            Status::Timeout => (CommandStatus::TimeLimitExceeded, None),
            _ => (CommandStatus::Finished, Some(outcome.exit_code())),
        };
        for file in output.files {
            wanted.entry(plain(&file.path)).and_modify(|(_, held)| *held = file.data);
        }
        let encode = |(name, held): (_, Option<_>)| Some((name, BASE64_STANDARD.encode(held?)));
        let limit = outcome.error.as_ref().filter(|_| outcome.status != Status::Error);
        Self {
            status: if return_code == Some(0) { RunStatus::Success } else { RunStatus::Failed },
            message: limit.map(|error| error.message.clone()).unwrap_or_default(),
            compile_result: (),
            run_result: Some(CommandResult {
                status,
                execution_time: outcome.usage.wall.as_secs_f64(),
                return_code,
                stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
                stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            }),
            executor_pod_name: (),
            files: wanted.into_values().filter_map(encode).collect(),
        }
    }
}
