//! Holds running code to its limits, passes on what it emits, and decides how it ended.

use std::fmt::Write;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use emberd_proto::api::{ErrorInfo, Event, Exit, Image, Limit, LimitHit, Outcome, State, Status};
use emberd_proto::link::{
    FromAgent, JobLimits, LEAST_DISPLAY_COST, MAX_DISPLAY_BYTES, MAX_IMAGE_BYTES, MAX_INSTALLS,
    Report, display_cost, image_cost, paths,
};
use emberd_proto::units::Size;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::channel::Replies;
use super::checkpoint::{Point, reason_for_no_copy};
use super::deadline::Deadline;
use super::display;
use super::installs::{Answer, MAX_REQUIREMENTS};
use super::meter::{Meter, SHORTEST_INTERVAL};
use super::outbox::Outbox;
use super::runner::Runner;
use super::sandbox::Sandbox;
use super::sync::lock;
use super::watchdog;
use crate::confine::python_messages::{Control, Message, number, text};

/// How long a runner that has finished is left alone, so that its exit does not delay the answer.
const KILL_DELAY: Duration = Duration::from_millis(1);
/// How long a cell has to end after each interrupt, before it is killed. The first can come
/// too early, or be caught.
const INTERRUPT_TIMEOUTS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(1)];
/// The longest that a cell may wait for its checkpoint without being charged for it.
const COPYING_TIME: Duration = Duration::from_secs(1);

/// The runner cuts its text well below these, which keep a report within one frame.
const MAX_VALUE: usize = 4 << 20;
const MAX_EXCEPTION: usize = 640 << 10;
const MAX_TRACEBACK_LINES: usize = 10_000;
/// How long a runner has to take the answer that it waits for.
const ANSWER_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// The sandbox ends with it.
    Script,
    /// The interpreter is kept if it can be.
    Cell,
}

/// What a runner is told to run.
pub(crate) struct RunnerRequest<'a> {
    pub(crate) kind: Kind,
    pub(crate) fields: &'a [&'a [u8]],
    /// A file to be its stdin, and a socket for its tools, each where it has one.
    pub(crate) descriptors: Vec<BorrowedFd<'a>>,
    pub(crate) may_install: bool,
}

/// Why the code is over.
#[derive(Clone, Copy)]
enum Ending {
    /// The runner says that it is done. User code can forge this, but it could end just as well.
    Reported(u8),
    Exited(Exit),
    OverLimit(Limit),
    Cancelled,
    ProtocolError,
}

/// Sends the runner its `request`, and supervises it until the code is over. `meanwhile` runs beside it.
pub(crate) async fn supervise(
    sandbox: &Arc<Sandbox>,
    runner: &mut Runner,
    request: RunnerRequest<'_>,
    limits: JobLimits,
    replies: &Replies,
    meanwhile: impl Future<Output = ()>,
) -> Result<Report> {
    let Runner { stdout, stderr, control, meter, .. } = runner;
    // Sending is a separate future, so that a daemon that reads slowly cannot delay the time limit.
    let (outbox, empty_outbox) = Outbox::new(replies);
    let (for_stdout, for_stderr) = (outbox.clone(), outbox.clone());
    let ((end, ended), all_sent) = (watch::channel(false), Notify::new());
    let verdict = async {
        let installs_left = if request.may_install { MAX_INSTALLS } else { 0 };
        let received = Received { installs_left, ..Received::default() };
        let mut supervisor = Supervisor { sandbox, control, meter, limits, outbox, received };
        let ending = tokio::select! {
            biased;
            ending = supervisor.start_and_wait(&request) => ending,
            () = async { meanwhile.await; replies.closed().await } => Ok(Ending::Cancelled),
        };
        let report = supervisor.finish(request.kind, ending).await;
        end.send_replace(true);
        if request.kind == Kind::Cell {
            // The session's processes run on, however long its client takes to read.
            watchdog::check_during(sandbox, meter, all_sent.notified()).await;
        }
        report
    };
    let send = async {
        let (stdout, stderr, emptied) = tokio::join!(
            biased;
            stdout.forward(Event::Stdout, for_stdout, ended.clone()),
            stderr.forward(Event::Stderr, for_stderr, ended),
            empty_outbox,
        );
        all_sent.notify_one();
        stdout.and(stderr).and(emptied)
    };

    let (report, sent) = tokio::join!(biased; verdict, send);
    sent?;
    report
}

struct Supervisor<'a> {
    sandbox: &'a Arc<Sandbox>,
    control: &'a mut Control,
    meter: &'a mut Meter,
    limits: JobLimits,
    outbox: Outbox,
    received: Received,
}

/// What the runner has sent so far.
#[derive(Default)]
struct Received {
    image_bytes: u64,
    display_bytes: u64,
    installs_left: u32,
    /// While it waits for an install: where the answer will come, and when its clock was last set back.
    install: Option<(oneshot::Receiver<Answer>, Instant)>,
    is_value_plain: bool,
    no_checkpoint: Option<&'static str>,
    exception: Option<ErrorInfo>,
    value: Option<String>,
}

impl Supervisor<'_> {
    async fn start_and_wait(&mut self, request: &RunnerRequest<'_>) -> Result<Ending> {
        *lock(&self.sandbox.extension) = Duration::ZERO;
        let deadline = Deadline::new(self.limits.timeout, self.sandbox.limits.millicpus);
        // A session's runner has met user code before, and may have stopped reading.
        match timeout(self.limits.timeout, self.control.send(request.fields, &request.descriptors))
            .await
        {
            Ok(sent) => sent.context("the runner died before it got the code")?,
            Err(_) => return Ok(Ending::ProtocolError),
        }
        self.wait_for_ending(deadline, self.limits).await
    }

    async fn wait_for_ending(
        &mut self,
        mut deadline: Deadline,
        limits: JobLimits,
    ) -> Result<Ending> {
        let mut next_sample = Instant::now() + SHORTEST_INTERVAL;
        let mut is_listening = true;
        loop {
            tokio::select! {
                biased;
                () = self.sandbox.cancel.notified() => return Ok(Ending::Cancelled),
                () = sleep_until(deadline.or_sooner(next_sample)) => {
                    deadline.note_waking(next_sample);
                    if let Some((_, since)) = &mut self.received.install {
                        deadline.postpone(std::mem::replace(since, Instant::now()).elapsed());
                    }
                    let mut overrun = watchdog::check_limits(self.sandbox, self.meter, &limits)?;
                    overrun.take_if(|limit| {
                        *limit == Limit::Memory && self.sandbox.kill_largest_command(limits.memory_bytes / 2)
                    });
                    let is_late = deadline.has_passed(*lock(&self.sandbox.extension), self.meter.cpu());
                    if let Some(limit) = overrun.or(is_late.then_some(Limit::Time)) {
                        return Ok(Ending::OverLimit(limit));
                    }
                    if let Some(is_computing) = self.meter.activity_change(&self.sandbox.proc) {
                        self.outbox.push(FromAgent::Computing(is_computing))?;
                    }
                    next_sample = Instant::now() + self.meter.interval(&limits);
                }
                message = self.control.next(), if is_listening => match message {
                    Ok(Some(message)) => {
                        if self.records_checkpoint(&message) {
                            deadline.postpone(self.meter.elapsed().min(COPYING_TIME));
                            continue;
                        }
                        if let [b"install", requirements] = message.fields()[..] {
                            if !self.begin_install(requirements).await {
                                return Ok(Ending::ProtocolError);
                            }
                            continue;
                        }
                        if let Some(ending) = self.handle(&message).unwrap_or(Some(Ending::ProtocolError)) {
                            return Ok(ending);
                        }
                    }
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        return Ok(Ending::ProtocolError);
                    }
                    // A program may close every descriptor, or become another program.
                    Ok(None) | Err(_) => is_listening = false,
                },
                Some((answer, since)) = installed(&mut self.received.install) => {
                    deadline.postpone(since.elapsed());
                    let code: &[u8] = if answer.is_ok() { b"0" } else { b"1" };
                    if !self.end_install(code, &answer.unwrap_or_else(|why| why)).await {
                        return Ok(Ending::ProtocolError);
                    }
                }
                exit = self.sandbox.exited() => return Ok(Ending::Exited(exit?)),
            }
        }
    }

    /// Asks the daemon, or refuses. Returns whether the runner has kept to the protocol.
    async fn begin_install(&mut self, requirements: &[u8]) -> bool {
        if self.received.install.is_some() || requirements.len() > MAX_REQUIREMENTS {
            return false;
        }
        let Some(left) = self.received.installs_left.checked_sub(1) else {
            let why = format!(
                "only a cell whose own text has `pip install` may install, and {MAX_INSTALLS} times"
            );
            return self.end_install(b"1", &why).await;
        };
        self.received.installs_left = left;
        let (request, answer) = self.sandbox.installs.request(text(requirements));
        self.received.install = Some((answer, Instant::now()));
        self.outbox.push(request).is_ok()
    }

    async fn end_install(&mut self, code: &[u8], message: &str) -> bool {
        self.received.install = None;
        let fields = [b"installed", code, message.as_bytes()];
        matches!(timeout(ANSWER_TIME, self.control.send(&fields, &[])).await, Ok(Ok(())))
    }

    fn display(&mut self, cost: u64, event: Event) -> Result<()> {
        self.received.display_bytes += cost;
        if self.received.display_bytes <= MAX_DISPLAY_BYTES {
            self.outbox.push(FromAgent::Event(event))?;
        }
        Ok(())
    }

    fn records_checkpoint(&self, message: &Message) -> bool {
        matches!(message.fields()[..], [b"checkpoint", word] if self.sandbox.checkpoints.record(word))
    }

    fn handle(&mut self, message: &Message) -> Result<Option<Ending>> {
        match message.fields()[..] {
            [b"exit", code] => return Ok(Some(Ending::Reported(number(code)?))),
            [b"exit", code, value, plain] if value.len() <= MAX_VALUE => {
                self.received.is_value_plain = !plain.is_empty();
                self.received.value = Some(text(value));
                return Ok(Some(Ending::Reported(number(code)?)));
            }
            [b"exception", name, details, errno, traceback]
                if self.received.exception.is_none()
                    && name.len() + details.len() + traceback.len() <= MAX_EXCEPTION =>
            {
                let mut exception = ErrorInfo::new(text(name), text(details));
                exception.traceback =
                    text(traceback).lines().take(MAX_TRACEBACK_LINES).map(Into::into).collect();
                self.received.exception = Some(exception);
                // Sample now, while a full disk or process table that caused it is still full.
                self.meter.sample(&self.limits, &self.sandbox.checkpoints)?;
                self.meter.note_errno(number(errno)?);
            }
            [b"image", format @ (b"png" | b"jpeg" | b"svg"), data] => {
                let image = Image { format: text(format), data: data.to_vec() };
                self.received.image_bytes += image_cost(&image);
                if self.received.image_bytes <= MAX_IMAGE_BYTES {
                    self.outbox.push(FromAgent::Event(Event::Image(image)))?;
                }
            }
            [b"display", ref fields @ ..] => {
                let display = display::parse(fields)?;
                self.display(display_cost(&display), Event::Display(display))?;
            }
            [b"number", count] => {
                self.display(LEAST_DISPLAY_COST, Event::CellNumber(number(count)?))?;
            }
            [b"clear", wait] => {
                self.display(LEAST_DISPLAY_COST, Event::ClearOutput { wait: !wait.is_empty() })?;
            }
            [b"obstacle", word] => self.received.no_checkpoint = Some(reason_for_no_copy(word)),
            // It came too late.
            [b"completions" | b"saved", _] => {}
            [b"restart"] => self.sandbox.checkpoints.set(Point::Absent("it was restarted")),
            _ => bail!("the message is unknown"),
        }
        Ok(None)
    }

    /// Interrupts a cell as Ctrl-C would, and returns how it ended, if it did.
    async fn interrupt(&mut self) -> Option<Ending> {
        let limits = JobLimits { cpu_timeout: None, ..self.limits };
        self.received.installs_left = 0;
        for time in INTERRUPT_TIMEOUTS {
            self.sandbox.interrupt();
            if self.received.install.is_some() {
                self.end_install(b"interrupted", "").await;
            }
            match self.wait_for_ending(Deadline::fixed(time), limits).await {
                Ok(Ending::OverLimit(Limit::Time) | Ending::Cancelled) => {}
                ending => return ending.ok(),
            }
        }
        None
    }

    async fn finish(mut self, kind: Kind, ending: Result<Ending>) -> Result<Report> {
        let is_cut_short = matches!(
            ending,
            Ok(Ending::OverLimit(Limit::Time | Limit::CpuTime) | Ending::Cancelled)
        );
        let last = match kind {
            Kind::Cell if is_cut_short => self.interrupt().await,
            _ => ending.as_ref().ok().copied(),
        };
        let is_waiting = matches!(last, Some(Ending::Reported(_)));
        let wall = self.meter.elapsed();
        let overrun = self.meter.sample(&self.limits, &self.sandbox.checkpoints);
        let (usage, limits_hit) = self.meter.finish(wall);
        let is_too_large = matches!(overrun, Ok(Some(Limit::Memory)))
            || matches!(last, Some(Ending::OverLimit(Limit::Memory)));
        let kept = kind == Kind::Cell && is_waiting && overrun.is_ok() && !is_too_large;
        if !kept {
            self.end_processes(kind, is_waiting);
        }
        let ending = match (ending?, overrun?) {
            (Ending::Reported(_) | Ending::Exited(_), Some(limit)) => Ending::OverLimit(limit),
            (ending, _) => ending,
        };
        let mut outcome = outcome_of(ending, self.received.exception, &self.limits);
        outcome.usage = usage;
        if let (Status::MemoryLimit, Some(error)) = (outcome.status, &mut outcome.error)
            && let Some(files) = self.meter.files_over_limit(self.limits.memory_bytes)
        {
            let (files, folders) = (Size(files), paths::SCRATCH.join(", "));
            write!(error.message, "; files count as memory, and those in {folders} take {files}")?;
            if kind == Kind::Cell {
                error.message.push_str(". The next cell has room to delete some");
            }
        }
        if is_cut_short && is_too_large {
            outcome.limits_hit.extend(self.limits.overrun(Limit::Memory).limits_hit);
        }
        outcome.limits_hit.extend(limits_hit);
        if self.received.image_bytes > MAX_IMAGE_BYTES
            || self.received.display_bytes > MAX_DISPLAY_BYTES
        {
            outcome.limits_hit.push(LimitHit { limit: Limit::Images, value: MAX_IMAGE_BYTES });
        }
        Ok(Report {
            outcome,
            value: self.received.value,
            state: if kept { State::Kept } else { State::Lost },
            is_value_plain: self.received.is_value_plain,
            no_checkpoint: self.received.no_checkpoint.map(Into::into),
            ..Report::ok()
        })
    }

    fn end_processes(&self, kind: Kind, is_waiting: bool) {
        if kind == Kind::Script && is_waiting {
            let sandbox = Arc::downgrade(self.sandbox);
            tokio::spawn(async move {
                sleep(KILL_DELAY).await;
                sandbox.upgrade().inspect(|sandbox| sandbox.kill());
            });
            return;
        }
        match kind {
            Kind::Script => self.sandbox.kill(),
            Kind::Cell => self.sandbox.kill_processes(),
        }
    }
}

/// The answer to the install that the runner waits for, if it does.
async fn installed(
    install: &mut Option<(oneshot::Receiver<Answer>, Instant)>,
) -> Option<(Answer, Instant)> {
    let (answer, since) = install.as_mut()?;
    Some((answer.await.unwrap_or_else(|_| Err("the sandbox has ended".into())), *since))
}

fn outcome_of(ending: Ending, exception: Option<ErrorInfo>, limits: &JobLimits) -> Outcome {
    let with = |status, exit, error| Outcome { exit, error, ..Outcome::new(status) };
    match ending {
        Ending::Reported(code) => outcome_of(Ending::Exited(Exit::Code(code)), exception, limits),
        Ending::Exited(exit @ Exit::Code(0)) => with(Status::Ok, Some(exit), None),
        // Python ends itself with SIGINT after an uncaught KeyboardInterrupt.
        Ending::Exited(exit @ Exit::Signal(signal)) if exception.is_none() => {
            let error = ErrorInfo::new("Killed", format!("signal {signal} ended the program"));
            with(Status::Killed, Some(exit), Some(error))
        }
        Ending::Exited(exit) => with(Status::Error, Some(exit), exception),
        Ending::OverLimit(limit) => {
            let mut outcome = limits.overrun(limit);
            // Where an interrupted cell had got to.
            if let (Some(error), Some(exception)) = (&mut outcome.error, exception) {
                error.traceback = exception.traceback;
            }
            outcome
        }
        Ending::Cancelled => with(Status::Cancelled, None, exception),
        Ending::ProtocolError => {
            let error = ErrorInfo::new("Killed", "the program misused emberd's control descriptor");
            with(Status::Killed, Some(Exit::Signal(9)), Some(error))
        }
    }
}
