//! What each tool does.

mod archive;
mod cell;
mod files;
mod sandboxes;

use emberd_proto::Failure;
use rmcp::model::JsonObject;

pub(super) use self::files::MAX_BASE64_PAGE;
pub(super) use self::sandboxes::INSTALL_TIMEOUT;
use super::arguments::Arguments;
use super::call::Call;
use super::catalog::Catalog;
use super::reply::Reply;

type Answer = Result<Reply, Failure>;

/// `None` where there is no such tool.
pub(super) async fn call(call: &Call, name: &str, given: JsonObject) -> Option<Answer> {
    let tools = Catalog { profile: None, has_own_sandbox: call.connection.is_some() }.tools();
    let schema = &tools.iter().find(|tool| tool.name == name)?.input_schema;
    let arguments = match Arguments::new(given, schema) {
        Ok(arguments) => arguments,
        Err(failure) => return Some(Err(failure)),
    };
    Some(match name {
        "execute_python_code" => cell::execute(call, arguments).await,
        "undo_last_cell" => cell::undo(call, arguments).await,
        "install_package" => sandboxes::install(call, arguments).await,
        "write_file" => files::write(call, arguments).await,
        "read_file" => files::read(call, arguments).await,
        "list_files" => files::list(call, arguments).await,
        "create_sandbox" => sandboxes::create(call, arguments).await,
        "list_sandboxes" => sandboxes::list(call, arguments).await,
        "remove_sandbox" => sandboxes::remove(call, arguments).await,
        _ => return None,
    })
}
