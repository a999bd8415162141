//! What each tool does. The type of its arguments stands beside it, and its doc comments are what the
//! model reads.

mod archive;
pub(super) mod cell;
pub(super) mod command;
pub(super) mod displays;
pub(super) mod files;
pub(super) mod functions;
pub(super) mod sandboxes;
pub(super) mod snapshots;

use emberd_proto::api::Failure;
use rmcp::model::JsonObject;

use super::arguments::parse;
use super::call::Call;
use super::reply::Reply;

type Answer = Result<Reply, Failure>;

/// `None` where there is no such tool.
pub(super) async fn call(call: &Call, name: &str, given: JsonObject) -> Option<Answer> {
    let upstreams = call.connection.as_ref().and_then(|it| it.upstreams.as_ref());
    let answer = async {
        Ok(Some(match name {
            "execute_python_code" => cell::execute(call, parse(given)?).await?,
            "run_command" => command::run(call, parse(given)?).await?,
            "edit_file" => command::edit(call, parse(given)?).await?,
            "undo_last_cell" => cell::undo(call, parse(given)?).await?,
            "install_package" => sandboxes::install(call, parse(given)?).await?,
            "write_file" => files::write(call, parse(given)?).await?,
            "read_file" => files::read(call, parse(given)?).await?,
            "list_files" => files::list(call, parse(given)?).await?,
            "create_sandbox" => sandboxes::create(call, parse(given)?).await?,
            "list_sandboxes" => sandboxes::list(call, parse(given)?).await?,
            "remove_sandbox" => sandboxes::remove(call, parse(given)?).await?,
            "save_snapshot" => snapshots::save(call, parse(given)?).await?,
            "restore_snapshot" => snapshots::restore(call, parse(given)?).await?,
            "fork_sandbox" => snapshots::fork(call, parse(given)?).await?,
            "search_functions" if let Some(upstreams) = upstreams => {
                functions::search(upstreams, parse(given)?).await?
            }
            _ => return Ok(None),
        }))
    };
    answer.await.transpose()
}
