//! Cells: code that runs in an interpreter which is kept.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use emberd_proto::link::{Budget, Report};
use emberd_proto::{ErrorInfo, Limit, Outcome, Status};

use crate::factory::Factory;
use crate::sandbox::{Attendant, Sandbox};
use crate::server::Replies;
use crate::supervisor::{self, Kind};

/// How often the watchdog looks at a session between cells, and at one that is paused.
const AWAKE_INTERVAL: Duration = Duration::from_millis(25);
const PAUSED_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn cell(
    factory: &Factory,
    sandbox: &Arc<Sandbox>,
    code: &str,
    budget: Budget,
    replies: &Replies,
) -> Result<Report> {
    sandbox.forget_cancel();
    let mut attendant = sandbox.attendant.lock().await;
    if attendant.is_lost {
        *attendant = factory.revive(sandbox).await?;
    } else if sandbox.has_exited() {
        return Ok(lost_meanwhile(sandbox, &mut attendant));
    }
    // A cell has no stdin.
    if attendant.stdin.take().is_some() && !factory.setup.has_cgroup && !sandbox.mark_watched() {
        tokio::spawn(watch_between_cells(Arc::downgrade(sandbox), budget));
    }
    attendant.meter.start_again()?;
    let order = (Kind::Cell, &[b"cell", code.as_bytes()][..]);
    let mut report =
        supervisor::attend(sandbox, &mut attendant, order, budget, replies, async {}).await?;
    attendant.is_lost = !report.kept;
    if !report.kept && report.outcome.error.is_none() {
        let message = "the cell ended the interpreter";
        report.outcome.error = Some(ErrorInfo::new("InterpreterEnded", message));
    }

    drop(attendant);
    let changed = sandbox.workdir.advance(&mut sandbox.known_files());
    report.outcome.limits_hit.extend(sandbox.workdir.send(changed, None, replies).await?);
    Ok(report)
}

/// Running the cell without its variables would mislead, so it is not run.
fn lost_meanwhile(sandbox: &Sandbox, attendant: &mut Attendant) -> Report {
    sandbox.kill_processes();
    attendant.is_lost = true;
    let message = "the interpreter died after the last cell, so this one was not run";
    let error = Some(ErrorInfo::new("Killed", message));
    Outcome { error, ..Outcome::new(Status::Killed) }.into()
}

/// Without a cgroup, nothing else limits what a session's threads and children do between cells.
async fn watch_between_cells(sandbox: Weak<Sandbox>, budget: Budget) {
    let budget = Budget { cpu_timeout: None, ..budget };
    let mut interval = AWAKE_INTERVAL;
    loop {
        tokio::time::sleep(interval).await;
        let Some(sandbox) = sandbox.upgrade() else { return };
        interval = if sandbox.is_paused() { PAUSED_INTERVAL } else { AWAKE_INTERVAL };
        if let Ok(mut attendant) = sandbox.attendant.try_lock()
            && !attendant.is_lost
        {
            let overrun = supervisor::patrol(&sandbox, &mut attendant.meter, &budget);
            if matches!(overrun, Ok(Some(Limit::Memory)) | Err(_)) {
                sandbox.kill_processes();
            }
        }
    }
}
