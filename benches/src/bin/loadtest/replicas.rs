//! What it costs to pass a session's request from one replica to another.

use std::time::Duration;

use anyhow::{Context, Result};
use emberd_bench::{Setup, fronts, snippets};
use emberd_proto::session::{SessionOptions, SessionRequest};
use emberd_testkit::{Daemon, Mode, ReplicaSet, eventually};

use crate::drive::{Load, Measured};

const REPLICAS: u8 = 3;

/// One client's cells, sent to the session's own replica and then to another, for each kind of id.
pub(crate) fn measure(setup: &Setup, time: Duration) -> Result<Vec<Measured>> {
    let (set, snippet) = (ReplicaSet::default(), snippets::print());
    let start = |place| {
        let variables = set.variables(place, REPLICAS);
        let mut settings = vec![("EMBERD_PROFILE", "default")];
        settings.extend(variables.iter().map(|(name, value)| (*name, value.as_str())));
        Ok(setup.serve(Mode::EmbeddedRecycle, &settings)?.0)
    };
    let daemons = (0..REPLICAS).map(start).collect::<Result<Vec<Daemon>>>()?;
    let has_session = |daemon: &&Daemon| daemon.pool().busy > 0;

    let mut results = Vec::new();
    for (kind, id) in [("generated", None), ("chosen", Some("chosen".to_owned()))] {
        eventually("no session is left", || !daemons.iter().any(|it| has_session(&it)));
        let create = SessionRequest::Create { id, options: SessionOptions::default() };
        daemons[0].ask(create)?;
        let id = daemons[0].sessions(false).pop().context("no session was made")?.id;
        let home = daemons.iter().find(has_session).context("no replica has the session")?;
        let other = daemons.iter().find(|it| !has_session(it)).context("every replica has it")?;
        for (way, daemon) in [("direct", home), ("passed on", other)] {
            let subject = || fronts::cell_in(daemon.socket(), &id, &snippet);
            let load = Load::closed(1, time / 4);
            let measured = load.drive(&format!("{kind} id, {way}"), &subject)?;
            println!("{measured}");
            results.push(measured);
        }
        home.ask(SessionRequest::Remove { id, force: true })?;
    }
    Ok(results)
}
