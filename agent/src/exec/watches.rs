//! A session's watches on folders. A worker in the sandbox keeps each, with the sandbox's rights.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use emberd_proto::api::{Change, Failure, FailureKind, MAX_AWAITED_CHANGES};
use emberd_proto::codec::{self, Encode};
use rustix::process::RawPid;
use tokio::time::timeout;

use super::executor::messages::{FromWorker, TakeChanges, Task, WATCH_WAIT};
use super::failure;
use super::sync::lock;
use super::worker::{self, Worker};

const MAX_WATCHES: usize = 16;
/// Beside the time for which it is asked to wait.
const ANSWER_TIME: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Watches(Mutex<HashMap<u64, Arc<Watch>>>);

struct Watch {
    path: String,
    pid: RawPid,
    worker: tokio::sync::Mutex<Worker>,
}

impl Watches {
    pub(crate) async fn start(
        &self,
        number: u64,
        worker: Worker,
        path: Vec<u8>,
        recursive: bool,
    ) -> Result<(), Failure> {
        let shown = String::from_utf8_lossy(&path).into();
        let watch = Watch { path: shown, pid: worker.pid, worker: worker.into() };
        watch.ask(&Task::Watch { path, recursive }).await?;
        let mut watches = lock(&self.0);
        if watches.len() >= MAX_WATCHES {
            let message = format!("the session has {MAX_WATCHES} watches, which is the most");
            return Err(Failure::new(FailureKind::Busy, message));
        }
        watches.insert(number, watch.into());
        Ok(())
    }

    /// A watch that fails has ended.
    pub(crate) async fn take(&self, number: u64, wait: bool) -> Result<Vec<Change>, Failure> {
        let watch = lock(&self.0).get(&number).cloned().ok_or_else(|| unknown(number))?;
        let taken = watch.ask(&TakeChanges { wait }).await.and_then(|changes| {
            let is_valid = !wait || changes.len() <= MAX_AWAITED_CHANGES;
            is_valid.then_some(changes).ok_or_else(worker::interfered_with)
        });
        taken.inspect_err(|_| drop(lock(&self.0).remove(&number)))
    }

    /// Returns the worker's id if it is waiting for a change, and so would not notice.
    pub(crate) fn stop(&self, number: u64) -> Result<Option<RawPid>, Failure> {
        let watch = lock(&self.0).remove(&number).ok_or_else(|| unknown(number))?;
        Ok(watch.worker.try_lock().is_err().then_some(watch.pid))
    }
}

impl Watch {
    async fn ask(&self, request: &(impl Encode + Sync)) -> Result<Vec<Change>, Failure> {
        let answer = async {
            let mut worker = self.worker.lock().await;
            // A worker that has ended may have said why.
            let _ = codec::write(&mut worker.requests, request).await;
            worker.answers.next().await
        };
        match timeout(WATCH_WAIT + ANSWER_TIME, answer).await {
            Ok(Some(FromWorker::Changes(changes))) => Ok(changes),
            Ok(Some(FromWorker::Failed { errno, message })) => {
                let error = worker::reported_error(errno, &message);
                Err(failure::of_file("watch", &self.path, &error, 0))
            }
            _ => {
                let message = format!("the process that watches {:?} was stopped", self.path);
                Err(Failure::new(FailureKind::Conflict, message))
            }
        }
    }
}

fn unknown(number: u64) -> Failure {
    let failure = Failure::new(FailureKind::NotFound, format!("there is no watch {number}"));
    Failure { errno: Some("ESRCH".into()), ..failure }
}
