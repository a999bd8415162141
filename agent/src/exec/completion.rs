//! Asks a session's interpreter, between cells, which names could follow what has been typed.

use std::time::Duration;

use anyhow::Result;
use emberd_proto::link::Report;
use tokio::time::timeout;

use super::runner::Runner;
use super::sandbox::Sandbox;
use super::watchdog;
use crate::confine::python_messages::text;

/// Looking up a name can run the user's code.
const TIME: Duration = Duration::from_secs(2);
const MAX_NAMES: usize = 1 << 20;

/// The report's value has a name on each line. An interpreter that has run no cell gives none.
pub(crate) async fn complete(sandbox: &Sandbox, typed: &str) -> Result<Report> {
    let mut report = Report::ok();
    let mut runner = sandbox.runner.lock().await;
    if runner.is_lost || runner.stdin.is_some() || runner.owes_answer || sandbox.has_exited() {
        return Ok(report);
    }
    runner.owes_answer = true;
    let Runner { control, meter, .. } = &mut *runner;
    let ask = async {
        control.send(&[b"complete", typed.as_bytes()], &[]).await.ok()?;
        control.skip_to(b"completions").await.ok()?
    };
    match watchdog::check_during(sandbox, meter, timeout(TIME, ask)).await {
        Ok(Some(message)) => {
            runner.owes_answer = false;
            let fields = message.fields();
            report.value = fields.get(1).filter(|it| it.len() <= MAX_NAMES).map(|it| text(it));
        }
        Ok(None) => {}
        Err(_) => sandbox.interrupt(),
    }
    Ok(report)
}
