//! Many programs, or one program with many inputs.

use axum::body::Bytes;
use axum::http::Method;
use axum::response::Response;
use emberd_proto::{Failure, Script};
use futures_util::StreamExt;
use futures_util::stream::{iter, unfold};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Asker, runs};
use crate::front::http::error::Result;
use crate::front::http::stream::{self, NDJSON};
use crate::front::http::table::{Content, Route};
use crate::json::{self, BatchLine, RunRequest};
use crate::service::{Batch, Verdict, check_batch_size};

/// Many programs, or one program with many inputs.
#[derive(JsonSchema)]
#[serde(untagged)]
enum BatchRequest {
    Programs(Programs),
    Inputs(Box<Inputs>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Programs {
    runs: Vec<RunRequest>,
    /// Whether a run that is not `ok` ends those after it.
    stop_on_failure: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(clippy::struct_field_names, reason = "the JSON names it")]
struct Inputs {
    /// The stdin of each run.
    inputs: Vec<String>,
    /// Whether a run that is not `ok` ends those after it.
    stop_on_failure: Option<bool>,
    #[serde(flatten)]
    run: RunRequest,
}

pub(super) fn routes() -> Vec<Route> {
    let request = json!({"code": "print(int(input()) * 2)", "inputs": ["1", "21"]});
    let line = runs::example("42\n", json!({"index": 1}));
    vec![
        Route::new(Method::POST, "/api/v1/batch", "batch", batch)
            .about("Run many scripts, each in a fresh sandbox. Each result is a line, as it ends")
            .takes(Content::json::<BatchRequest>(request))
            .gives(200, Content::of::<BatchLine>(NDJSON, line))
            .refuses(&[422, 429]),
    ]
}

impl BatchRequest {
    /// Settles the form first, since serde's own untagged enums cannot say what is wrong.
    fn parse(text: &[u8]) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Form {
            runs: Option<Vec<IgnoredAny>>,
            inputs: Option<Vec<IgnoredAny>>,
            stdin: Option<IgnoredAny>,
        }
        let form: Form = json::parse(text)?;
        // Counted before they are kept: a run takes far more memory than the text of an empty one.
        check_batch_size(form.runs.iter().chain(&form.inputs).map(Vec::len).sum())?;
        match form {
            Form { runs: Some(_), inputs: None, .. } => json::parse(text).map(Self::Programs),
            Form { runs: None, inputs: Some(_), stdin: None } => {
                json::parse(text).map(Self::Inputs)
            }
            Form { runs: None, inputs: Some(_), .. } => {
                Err(Failure::invalid("`inputs` takes the place of `stdin`; give only one"))
            }
            _ => Err(Failure::invalid("a batch has either `runs`, or `code` and `inputs`")),
        }
    }
}

async fn batch(Asker { service, caller }: Asker, body: Bytes) -> Result<Response> {
    let request = BatchRequest::parse(&body)?;
    drop(body);
    match request {
        BatchRequest::Programs(Programs { runs, stop_on_failure }) => {
            let scripts = runs.into_iter().map(Script::try_from);
            Ok(respond(None, service.batch(&caller, scripts, stop_on_failure == Some(true))?))
        }
        BatchRequest::Inputs(request) => {
            let Inputs { inputs, stop_on_failure, run } = *request;
            let script = Script::try_from(run)?;
            let scripts = inputs.into_iter().map(move |stdin| Ok(script.clone().stdin(stdin)));
            let mut batch = service.batch(&caller, scripts, stop_on_failure == Some(true))?;
            // What is wrong with one run is wrong with them all, and so with the request.
            match batch.next().await {
                Some((_, Err(failure))) => Err(failure.into()),
                first => Ok(respond(first, batch)),
            }
        }
    }
}

fn respond(
    first: Option<(usize, Verdict)>,
    batch: Batch<impl Iterator<Item = Result<Script, Failure>> + Send + 'static>,
) -> Response {
    let rest = unfold(batch, |mut batch| async { Some((batch.next().await?, batch)) });
    let lines = iter(first).chain(rest).map(|(index, verdict)| BatchLine::new(index, verdict));
    stream::respond(NDJSON, lines)
}
