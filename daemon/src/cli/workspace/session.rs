//! Finds or makes the session that a command names.

use std::io;
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use emberd_proto::api::{
    Client, ClientError, CreateSession, Event, Failure, FailureKind, GetSession, Outcome,
    SessionOptions, Status,
};

use crate::cli::compare::Choices;
use crate::cli::{connect, report, stdio};
use crate::config::{Loaded, Sources};

/// A connection to the daemon that has the session `id`.
pub(super) async fn existing(loaded: &Loaded, id: &str) -> Result<Client> {
    let hint = "`emberd sessions` lists them, and `emberd shell NAME` or `emberd exec --create NAME` makes one";
    let Some((mut client, _)) = connect::with_sessions(loaded).await? else {
        bail!(
            Failure::invalid(format!(
                "there is no session {id:?}: {}",
                connect::none_running(loaded)
            ))
            .with_hint(hint)
        );
    };
    match client.ask(GetSession { id: id.into() }).await {
        Err(ClientError::Failed(failure)) if failure.kind == FailureKind::NotFound => {
            bail!(failure.with_hint(hint))
        }
        found => Ok(found.map(|_| client)?),
    }
}

/// As [`existing`], and makes the session if there is none of that name.
pub(super) async fn find_or_create(sources: &Sources, loaded: &Loaded, id: &str) -> Result<Client> {
    if let Ok(client) = existing(loaded, id).await {
        return Ok(client);
    }
    let (mut client, daemon) = connect::suitable(sources, loaded).await?;
    let Choices { profile, memory_bytes, .. } = Choices::new(loaded, &daemon, "data");
    let options = SessionOptions { profile, memory_bytes, ..SessionOptions::default() };
    let create = CreateSession { id: Some(id.into()), options };
    match client.call(create, tokio::io::empty(), show, std::future::pending()).await {
        // Another command was quicker.
        Err(ClientError::Failed(failure)) if failure.kind == FailureKind::Conflict => Ok(client),
        created => Ok(created.map(|_| client)?),
    }
}

pub(super) fn show(event: Event) -> io::Result<()> {
    match event {
        Event::Stdout(bytes) => stdio::print(bytes)?,
        Event::Stderr(bytes) => stdio::write_all(io::stderr().as_fd(), &bytes)?,
        Event::Progress(line) => report::note(line),
        _ => {}
    }
    Ok(())
}

/// Says what a command's own output does not.
pub(super) fn explain(outcome: &Outcome) {
    outcome.limits_hit.iter().for_each(report::note);
    if let (Status::Killed, Some(error)) = (outcome.status, &outcome.error) {
        report::note(&error.message);
    }
}
