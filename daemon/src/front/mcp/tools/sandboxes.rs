//! `create_sandbox`, `list_sandboxes`, `remove_sandbox` and `install_package`

use std::time::Duration;

use emberd_proto::FailureKind;
use emberd_proto::session::{SessionInfo, SessionOptions, SessionReply, SessionRequest};
use serde_json::{Value, json};

use super::Answer;
use crate::front::mcp::arguments::Arguments;
use crate::front::mcp::call::{Call, needs_id, unexpected};
use crate::front::mcp::reply::{self, Reply};
use crate::front::mcp::{catalog, text};
use crate::json::timestamp;

pub(in crate::front::mcp) const INSTALL_TIMEOUT: Duration = Duration::from_mins(1);

pub(super) async fn create(call: &Call, mut arguments: Arguments) -> Answer {
    let (idle_timeout, profile) = (arguments.timeout()?, arguments.optional("profile")?);
    let checkpoint = arguments.optional("checkpoint")?.unwrap_or(true);
    let options = SessionOptions { profile, idle_timeout, checkpoint, ..SessionOptions::default() };
    let session = call.create(None, options).await?;
    let profile = call.describe(Some(session.profile.clone())).await;
    let mut fields = entry("sandbox_id", &session);
    fields["environment"] = profile.ok().as_ref().map(catalog::environment).into();
    Ok(Reply::success(fields))
}

pub(super) async fn list(call: &Call, mut arguments: Arguments) -> Answer {
    let sessions = call.sandboxes(arguments.flag("include_inactive")?).await?;
    let sandboxes: Vec<Value> = sessions.iter().map(|session| entry("id", session)).collect();
    Ok(Reply::success(json!({"sandboxes": sandboxes, "count": sessions.len()})))
}

fn entry(id_field: &str, session: &SessionInfo) -> Value {
    let mut entry = json!({
        id_field: session.id,
        "created_at": timestamp(session.created_at),
        "last_used": timestamp(session.last_used),
        "profile": session.profile,
    });
    match &session.ended {
        Some(why) => entry["ended"] = why.as_str().into(),
        None => entry["is_busy"] = session.is_busy.into(),
    }
    entry
}

/// Takes no turn, since it is the way to stop code that holds one.
pub(super) async fn remove(call: &Call, mut arguments: Arguments) -> Answer {
    let own = call.connection.as_ref().map(|connection| connection.own.clone());
    let id = arguments.sandbox_id()?.or(own).ok_or_else(needs_id)?;
    let request = SessionRequest::Remove { id: id.clone(), force: arguments.flag("force")? };
    call.ask_in(&id, request, Vec::new()).await.map_err(|failure| match failure.kind {
        FailureKind::Conflict => failure.with_hint("wait for the code, or pass `force`: true"),
        _ => failure,
    })?;
    if let Some(connection) = &call.connection {
        connection.note_gone(&id);
    }
    Ok(Reply::success(json!({"message": format!("Sandbox {id} was removed")})))
}

pub(super) async fn install(call: &Call, mut arguments: Arguments) -> Answer {
    let packages = vec![arguments.required("package")?];
    let timeout = arguments.timeout()?.or(Some(INSTALL_TIMEOUT));
    let sandbox = call.sandbox(arguments.sandbox_id()?).await?;
    let request = SessionRequest::Install { id: sandbox.id.clone(), packages, timeout };
    let (status, message, error) = match call.ask_in(&sandbox.id, request, Vec::new()).await {
        Ok((SessionReply::Installed { message }, _)) => {
            ("success", text::cut(&message, text::LIMIT, "they are not kept"), None)
        }
        Ok(_) => return Err(unexpected()),
        Err(failure) => ("error", "Nothing was installed".into(), Some(reply::explain(&failure))),
    };
    let fields = json!({
        "output": {"status": status, "message": message},
        "error": error,
        "exit_code": u8::from(error.is_some()),
        "sandbox_id": sandbox.id,
    });
    Ok(Reply::new(error.is_none(), fields))
}
