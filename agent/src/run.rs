//! One run, from the user's files to the verdict.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use emberd_proto::link::{Budget, FromAgent, Job, MAX_LISTED_FILES, ToAgent};
use emberd_proto::{
    ErrorInfo, Event, Exit, Failure, FailureKind, InputFile, Limit, LimitHit, Outcome, Status,
};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::files::Snapshot;
use crate::message::{self, Message};
use crate::meter::{Meter, SHORTEST_INTERVAL};
use crate::output;
use crate::sandbox::{Attendant, Control, Sandbox};
use crate::server::{Orders, Replies};

const SCRIPT: &str = "main.py";
/// How long a runner that is out of time gets to flush a half-printed line.
const LAST_WORDS: Duration = Duration::from_millis(20);
/// How long a runner that has finished is left alone, so that its exit does not delay the answer.
const REPRIEVE: Duration = Duration::from_millis(1);

/// Why a run is over.
enum Ending {
    /// The runner says that it is done. User code can forge this, but it could exit just as well.
    Reported(u8),
    Exited(Exit),
    Overran(Limit),
    Cancelled,
    Garbled,
}

pub(crate) async fn run(
    sandbox: &Arc<Sandbox>,
    job: Job,
    replies: &Replies,
    orders: Orders,
) -> Result<Outcome> {
    let mut attendant = sandbox.attendant.try_lock().context("the sandbox is busy")?;
    let Attendant { stdin, stdout, stderr, control, meter } = &mut *attendant;
    let stdin = stdin.take().context("the sandbox has been used")?;
    let mut input = Input { orders, pending: Vec::new() };
    let before = place_files(sandbox, &job, &mut input).await?;
    if !job.files.is_empty() {
        replies.send(FromAgent::Started).await?;
    }

    meter.start();
    send_job(control, &job).await.context("the runner died before it got the code")?;
    let (end, ended) = watch::channel(false);
    let verdict = async {
        let mut supervisor = Supervisor { sandbox, meter, budget: job.budget, exception: None };
        let ending = tokio::select! {
            biased;
            ending = supervisor.await_ending(control) => ending,
            () = replies.closed() => Ok(Ending::Cancelled),
            never = input.feed(stdin) => never,
        };
        let verdict = supervisor.conclude(ending).await;
        end.send_replace(true);
        verdict
    };
    let (verdict, stdout, stderr) = tokio::join!(
        biased;
        verdict,
        output::forward(stdout, Event::Stdout, sandbox, replies, ended.clone()),
        output::forward(stderr, Event::Stderr, sandbox, replies, ended),
    );
    let mut outcome = verdict?;
    stdout.and(stderr)?;

    let data_budget = job.return_file_data.then_some(sandbox.limits.disk_bytes);
    if !sandbox.workdir.send_changes(&before, data_budget, replies).await? {
        let value = MAX_LISTED_FILES as u64;
        outcome.limits_hit.push(LimitHit { limit: Limit::ListedFiles, value });
    }
    Ok(outcome)
}

/// The bytes that follow an operation.
struct Input {
    orders: Orders,
    pending: Vec<u8>,
}

impl Input {
    /// The next bytes, at most `most` of them, or `None` at the end.
    async fn next(&mut self, most: u64) -> Option<Vec<u8>> {
        if self.pending.is_empty() {
            let Ok(ToAgent::Input(bytes)) = self.orders.recv().await else { return None };
            self.pending = bytes;
        }
        let count = self.pending.len().min(usize::try_from(most).unwrap_or(usize::MAX));
        let rest = self.pending.split_off(count);
        Some(std::mem::replace(&mut self.pending, rest))
    }

    /// Writes the rest to `stdin` for as long as the program reads it, and never completes.
    async fn feed<Never>(&mut self, mut stdin: pipe::Sender) -> Never {
        while let Some(bytes) = self.next(u64::MAX).await
            && stdin.write_all(&bytes).await.is_ok()
        {}
        drop(stdin);
        std::future::pending().await
    }
}

async fn place_files(sandbox: &Sandbox, job: &Job, input: &mut Input) -> Result<Snapshot> {
    let mut placed = Snapshot::default();
    let mut script = sandbox.workdir.create(SCRIPT)?;
    script.write_all(&job.code).map_err(|error| refusal(sandbox, SCRIPT, &error))?;
    placed.record(SCRIPT, &script)?;
    for InputFile { path, size } in &job.files {
        let refuse = |error: io::Error| refusal(sandbox, path, &error);
        let mut file = sandbox.workdir.create(path).map_err(refuse)?;
        let mut left = *size;
        while left > 0 {
            let bytes = input.next(left).await.ok_or_else(|| {
                Failure::invalid(format!("the input ended {left} bytes before the end of {path:?}"))
            })?;
            file.write_all(&bytes).map_err(refuse)?;
            left -= bytes.len() as u64;
        }
        placed.record(path, &file)?;
    }
    Ok(placed)
}

fn refusal(sandbox: &Sandbox, path: &str, error: &io::Error) -> Failure {
    if error.kind() == io::ErrorKind::StorageFull {
        let hit = LimitHit { limit: Limit::Disk, value: sandbox.limits.disk_bytes };
        return Failure::new(FailureKind::TooLarge, format!("cannot write {path:?}: {hit}"));
    }
    Failure::invalid(format!("cannot write {path:?}: {error}"))
}

async fn send_job(control: &mut Control, job: &Job) -> io::Result<()> {
    fn list(items: impl Iterator<Item: AsRef<str>>) -> String {
        items.fold(String::new(), |list, item| list + item.as_ref() + "\0")
    }
    let args = list(job.args.iter());
    let env = list(job.env.iter().map(|(name, value)| format!("{name}={value}")));
    let paths = list(job.files.iter().map(|file| &file.path));
    control.send(&[b"run", &job.code, args.as_bytes(), env.as_bytes(), paths.as_bytes()]).await
}

/// Holds running code to its budget.
struct Supervisor<'a> {
    sandbox: &'a Arc<Sandbox>,
    meter: &'a mut Meter,
    budget: Budget,
    exception: Option<ErrorInfo>,
}

impl Supervisor<'_> {
    async fn await_ending(&mut self, control: &mut Control) -> Result<Ending> {
        let deadline = Instant::now() + self.budget.timeout;
        let mut next_sample = Instant::now() + SHORTEST_INTERVAL;
        let mut is_listening = true;
        loop {
            tokio::select! {
                biased;
                () = self.sandbox.cancel.notified() => return Ok(Ending::Cancelled),
                () = sleep_until(next_sample.min(deadline)) => {
                    if let Some(limit) = self.patrol(deadline)? {
                        return Ok(Ending::Overran(limit));
                    }
                    next_sample = Instant::now() + self.meter.interval(&self.budget);
                }
                message = control.next(), if is_listening => match message {
                    Ok(Some(message)) => match self.hear(&message) {
                        Ok(None) => {}
                        Ok(Some(ending)) => return Ok(ending),
                        Err(_) => return Ok(Ending::Garbled),
                    },
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        return Ok(Ending::Garbled);
                    }
                    // A program may close every descriptor, or become another program.
                    Ok(None) | Err(_) => is_listening = false,
                },
                exit = self.sandbox.exited() => return Ok(Ending::Exited(exit?)),
            }
        }
    }

    /// Takes a sample, acts on it, and returns the limit that the sandbox is past, if any.
    fn patrol(&mut self, deadline: Instant) -> Result<Option<Limit>> {
        let was_stopped = self.meter.is_over_share();
        let overrun = self.meter.sample(&self.budget)?;
        if was_stopped || self.meter.is_over_share() {
            self.sandbox.set_stopped(self.meter.is_over_share());
        }
        Ok(overrun.or((Instant::now() >= deadline).then_some(Limit::Time)))
    }

    fn hear(&mut self, message: &Message) -> Result<Option<Ending>> {
        match message.fields()[..] {
            [b"exit", code] => Ok(Some(Ending::Reported(message::number(code)?))),
            [b"exception", name, text, errno, traceback] if self.exception.is_none() => {
                let mut exception = ErrorInfo::new(message::text(name), message::text(text));
                exception.traceback = message::text(traceback).lines().map(Into::into).collect();
                self.exception = Some(exception);
                // What caused it is still there to be seen.
                let overrun = self.meter.sample(&self.budget)?;
                self.meter.note_errno(message::number(errno)?);
                Ok(overrun.map(Ending::Overran))
            }
            _ => anyhow::bail!("the message is unknown"),
        }
    }

    /// Ends the sandbox's processes, and judges the run.
    async fn conclude(self, ending: Result<Ending>) -> Result<Outcome> {
        let wall = self.meter.elapsed();
        let overrun = self.meter.sample(&self.budget);
        let (usage, limits_hit) = self.meter.finish(wall);
        if let Ok(Ending::Reported(_)) = ending {
            let sandbox = Arc::downgrade(self.sandbox);
            tokio::spawn(async move {
                sleep(REPRIEVE).await;
                sandbox.upgrade().inspect(|sandbox| sandbox.kill());
            });
        } else {
            if let Ok(Ending::Overran(Limit::Time | Limit::CpuTime) | Ending::Cancelled) = ending {
                self.sandbox.signal_runner(output::FLUSH);
                sleep(LAST_WORDS).await;
            }
            self.sandbox.kill();
        }
        let ending = match (ending?, overrun?) {
            (Ending::Reported(_) | Ending::Exited(_), Some(limit)) => Ending::Overran(limit),
            (ending, _) => ending,
        };
        let mut outcome = judge(&ending, self.exception, &self.budget);
        outcome.usage = usage;
        outcome.limits_hit.extend(limits_hit);
        Ok(outcome)
    }
}

fn judge(ending: &Ending, exception: Option<ErrorInfo>, budget: &Budget) -> Outcome {
    let with = |status, exit, error| Outcome { exit, error, ..Outcome::new(status) };
    match *ending {
        Ending::Reported(code) => judge(&Ending::Exited(Exit::Code(code)), exception, budget),
        Ending::Exited(exit @ Exit::Code(0)) => with(Status::Ok, Some(exit), None),
        // Python ends itself with SIGINT after an uncaught KeyboardInterrupt.
        Ending::Exited(exit @ Exit::Signal(signal)) if exception.is_none() => {
            let error = ErrorInfo::new("Killed", format!("signal {signal} ended the program"));
            with(Status::Killed, Some(exit), Some(error))
        }
        Ending::Exited(exit) => with(Status::Error, Some(exit), exception),
        Ending::Overran(limit) => budget.overrun(limit),
        Ending::Cancelled => Outcome::new(Status::Cancelled),
        Ending::Garbled => {
            let error =
                ErrorInfo::new("Killed", "the program wrote to emberd's control descriptor");
            with(Status::Killed, Some(Exit::Signal(9)), Some(error))
        }
    }
}
