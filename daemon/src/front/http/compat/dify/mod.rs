//! The API of Dify's sandbox, which runs its code nodes and its Jinja templates.

use axum::http::Method;
use axum::response::Response;
use emberd_proto::api::{Failure, FailureKind, Outcome, RunRequest, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::front::http::body::JsonBody;
use crate::front::http::error::{ApiError, Result};
use crate::front::http::requester::Requester;
use crate::front::http::stream;
use crate::front::http::table::{Content, Route};
use crate::front::json::Text;
use crate::service::Captured;
use crate::spool::Slice;

/// `preload` is ignored, as it is by default in Dify's sandbox. So is `enable_network`, which Dify
/// always sends: the profile decides.
#[derive(Deserialize, JsonSchema)]
struct DifyRequest {
    /// `python3`.
    language: String,
    code: String,
}

#[derive(Serialize, JsonSchema)]
struct DifyResponse {
    /// 0 where the code ran, and otherwise minus an HTTP status.
    code: i32,
    message: String,
    data: DifyOutput,
}

#[derive(Serialize, JsonSchema)]
struct DifyOutput {
    stdout: Text,
    /// Empty where the code succeeded, since Dify fails a node that has any.
    error: Text,
}

pub(super) fn routes() -> Vec<Route> {
    let request = json!({"language": "python3", "code": "print(1)", "preload": ""});
    let response = json!({"code": 0, "message": "success", "data": {"stdout": "1\n", "error": ""}});
    vec![
        Route::new(Method::POST, "/v1/sandbox/run", "dify_run", run)
            .about("Run a script, as Dify's sandbox does")
            .takes(Content::json::<DifyRequest>(request))
            .gives(200, Content::json::<DifyResponse>(response)),
    ]
}

async fn run(requester: Requester, JsonBody(request): JsonBody<DifyRequest>) -> Result<Response> {
    let response = match run_python(&requester, request).await {
        Ok((outcome, output)) => DifyResponse::of_run(&outcome, output),
        // Dify tries these again.
        Err(failure) if matches!(failure.kind, FailureKind::Busy | FailureKind::Unavailable) => {
            return Err(Failure { kind: FailureKind::Unavailable, ..failure }.into());
        }
        // It shows the message only where the status is 200.
        Err(failure) => {
            let ApiError { status, body } = failure.into();
            let data = DifyOutput { stdout: Text(Slice::default()), error: Text(Slice::default()) };
            DifyResponse { code: -i32::from(status.as_u16()), message: body.text(), data }
        }
    };
    stream::json(requester.owner(), response).await
}

async fn run_python(
    requester: &Requester,
    DifyRequest { language, code }: DifyRequest,
) -> Result<(Outcome, Captured), Failure> {
    if language != "python3" {
        let failure = Failure::invalid(format!("emberd runs only Python, and not {language:.40}"));
        return Err(failure.with_hint("set the code node's language to Python 3"));
    }
    // Dify takes it for granted, and wraps each template in a script that has this line.
    let needs_jinja = code.lines().any(|line| line.trim() == "import jinja2");
    let requirements = if needs_jinja { vec!["jinja2".into()] } else { Vec::new() };
    let run = RunRequest {
        code: code.into(),
        requirements,
        fetch_files: Some(Vec::new()),
        ..RunRequest::default()
    };
    requester.api.run(run.into()).capture(requester.owner()).await
}

impl DifyResponse {
    fn of_run(outcome: &Outcome, output: Captured) -> Self {
        let says = |text: String| Slice::from(text.into_bytes());
        let error = match (outcome.status, &outcome.error) {
            // The node's result is in its output, and may be the part that was cut.
            (Status::Ok, _) if outcome.truncated => says("the output is over its limit".into()),
            (Status::Ok, _) => Slice::default(),
            (Status::Error, _) if output.stderr.size() > 0 => output.stderr,
            (_, Some(error)) => says(format!("{}: {}", error.name, error.message)),
            (_, None) => says(format!("the code ended with exit code {}", outcome.exit_code())),
        };
        let data = DifyOutput { stdout: Text(output.stdout), error: Text(error) };
        Self { code: 0, message: "success".into(), data }
    }
}
