//! Passes an agent's events on to a client, and holds both to their limits.

use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use emberd_proto::api::{Event, Failure, Limit, LimitHit, Outcome, check_path};
use emberd_proto::codec::CHUNK;
use emberd_proto::link::{self, FromAgent, JobLimits, MAX_LISTED_FILES, Report, ToAgent};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::conversation::{Conversation, Fault};
use super::display;
use super::extension::{CoreShare, Extension, release_if_slow};
use super::handle::Sandbox;
use super::truncation::Truncation;

/// How long past its time limit an agent may take to say so, before the daemon stops believing it.
const GRACE: Duration = Duration::from_secs(8);
/// How long a client may pause while it sends files, and an agent take to return them.
pub const TRANSFER_TIME: Duration = Duration::from_mins(1);
/// How long a client may keep one operation's output waiting, in all.
const READING_TIME: Duration = Duration::from_mins(10);
/// What is left of that once the operation is cancelled, and a session's next cell may be waiting.
const READING_TIME_AFTER_CANCEL: Duration = Duration::from_millis(400);

/// What one operation may use.
pub struct OperationLimits<'a> {
    pub job_limits: JobLimits,
    /// For the files that it returns.
    pub file_bytes: u64,
    /// For each of stdout and stderr. `None` lets all of them through.
    pub output_bytes: Option<u64>,
    /// For an operation that runs the user's code.
    pub core: Option<&'a dyn CoreShare>,
}

/// Installs packages for a cell or a command that is running.
#[async_trait]
pub trait Installer: Sync {
    /// Takes one requirement on each line, and says what was done.
    async fn install(&self, requirements: &str) -> Result<String, Failure>;
}

#[expect(clippy::struct_excessive_bools, reason = "they are separate facts")]
pub(super) struct Delivery<'a> {
    limits: &'a OperationLimits<'a>,
    events: &'a mpsc::Sender<Event>,
    cancel: &'a CancellationToken,
    extension: &'a Extension,
    pub(super) allows_absolute_paths: bool,
    pub(super) installer: Option<(&'a dyn Installer, &'a Sandbox)>,
    installs: u32,
    display_bytes_left: u64,
    /// The name of the one file that was asked for. It replaces the agent's.
    pub(super) file_name: Option<Vec<u8>>,
    pub(super) expects_attached: bool,
    /// Whether the client was given up only after a cancel, and whether in the middle of a file.
    was_interrupted: bool,
    has_cut_file: bool,
    /// What is left of [`READING_TIME`], or `None` once the client has been given up.
    reading_time: Option<Duration>,
    /// For stdout and stderr.
    truncations: Option<[Truncation; 2]>,
    deadline: Instant,
    is_uploading: bool,
    files: usize,
    /// Bytes of files and images that may still come, and bytes that the last file still lacks.
    data_left: u64,
    file_left: u64,
}

impl<'a> Delivery<'a> {
    pub(super) fn new(
        limits: &'a OperationLimits<'a>,
        events: &'a mpsc::Sender<Event>,
        cancel: &'a CancellationToken,
        extension: &'a Extension,
    ) -> Self {
        let truncation = |bytes| Truncation::new(usize::try_from(bytes).unwrap_or(usize::MAX));
        Self {
            limits,
            events,
            cancel,
            extension,
            allows_absolute_paths: false,
            installer: None,
            installs: 0,
            display_bytes_left: link::MAX_DISPLAY_BYTES,
            file_name: None,
            expects_attached: false,
            was_interrupted: false,
            has_cut_file: false,
            reading_time: Some(READING_TIME),
            truncations: limits.output_bytes.map(|bytes| [bytes; 2].map(truncation)),
            deadline: Instant::now() + limits.job_limits.timeout + GRACE,
            is_uploading: false,
            files: 0,
            data_left: limits.file_bytes.saturating_add(link::MAX_IMAGE_BYTES),
            file_left: 0,
        }
    }

    /// Gives the input time to arrive, until the agent says that the code has started.
    pub(super) fn expect_upload(&mut self) {
        self.is_uploading = true;
        self.deadline += 10 * TRANSFER_TIME;
    }

    pub(super) async fn receive(&mut self, mut agent: Conversation<'_>) -> Result<Report, Fault> {
        let core = self.limits.core;
        let set_computing = |is_computing| _ = core.inspect(|it| it.set_computing(is_computing));
        // A stream of messages that never runs dry would keep a timer alone from firing.
        while let deadline = self.deadline + self.extension.beside_client()
            && Instant::now() < deadline
        {
            let next = release_if_slow(core.filter(|_| self.is_uploading), agent.next());
            let Ok(message) = timeout_at(deadline, next).await else { continue };
            match message? {
                FromAgent::Started => {
                    let running = Instant::now() + self.limits.job_limits.timeout + GRACE;
                    self.deadline = self.deadline.min(running);
                    self.is_uploading = false;
                    set_computing(true);
                }
                FromAgent::Computing(is_computing) => set_computing(is_computing),
                FromAgent::Event(event) => match self.vet(event) {
                    Ok(event) => self.send(event).await,
                    Err(why) => return Err(Fault::Broken(format!("its agent sent {why}"))),
                },
                FromAgent::Install(id, requirements) => {
                    set_computing(false);
                    self.install(id, &requirements).await?;
                    set_computing(true);
                }
                FromAgent::Finished(report) if self.file_left == 0 => return Ok(report),
                _ => return Err(Fault::protocol()),
            }
        }
        // Not a timeout: only the agent knows whether the code ran out of time.
        Err(Fault::silent())
    }

    async fn install(&mut self, id: link::InstallId, requirements: &str) -> Result<(), Fault> {
        self.installs += 1;
        let allowed = self.installer.filter(|_| self.installs <= link::MAX_INSTALLS);
        let ((installer, sandbox), began) = (allowed.ok_or_else(Fault::protocol)?, Instant::now());
        // The agent answers a cancelled cell itself.
        if let Some(answer) = self.cancel.run_until_cancelled(installer.install(requirements)).await
        {
            let answer = answer.map_err(|failure| format!("{failure:.8000}"));
            let told = sandbox.container.begin(ToAgent::Installed(sandbox.id(), id, answer)).await;
            told.map_err(|failure| Fault::Broken(failure.message))?;
        }
        self.deadline += began.elapsed();
        Ok(())
    }

    fn vet(&mut self, event: Event) -> Result<Event, &'static str> {
        let spend = |left: &mut u64, bytes: u64| {
            left.checked_sub(bytes).map(|rest| *left = rest).ok_or("too much data")
        };
        match (event, &mut self.truncations) {
            (Event::Stdout(bytes), Some([stream, _])) => Ok(Event::Stdout(stream.admit(bytes))),
            (Event::Stderr(bytes), Some([_, stream])) => Ok(Event::Stderr(stream.admit(bytes))),
            (event @ (Event::Stdout(_) | Event::Stderr(_)), None) => Ok(event),
            (Event::File { path, size, has_data }, _) => {
                let path = if let Some(asked_for) = self.file_name.take() {
                    asked_for
                } else {
                    let relative = path.strip_prefix(b"/").filter(|_| self.allows_absolute_paths);
                    check_path(relative.unwrap_or(&path)).map_err(|_| "a bad file name")?;
                    path
                };
                if self.files == 0 {
                    self.deadline += TRANSFER_TIME;
                }
                self.files += 1;
                if self.files > MAX_LISTED_FILES || self.file_left > 0 {
                    return Err("too many files, or part of one");
                }
                self.file_left = if has_data { size } else { 0 };
                spend(&mut self.data_left, self.file_left)?;
                Ok(Event::File { path, size, has_data })
            }
            (Event::FileData(bytes), _) => {
                spend(&mut self.file_left, bytes.len() as u64).map(|()| Event::FileData(bytes))
            }
            (Event::Image(image), _) => {
                if !["png", "jpeg", "svg"].contains(&image.format.as_str()) {
                    return Err("an image of an unknown format");
                }
                spend(&mut self.data_left, link::image_cost(&image)).map(|()| Event::Image(image))
            }
            (Event::Display(display), _) => {
                spend(&mut self.display_bytes_left, link::display_cost(&display))?;
                Ok(Event::Display(display::sanitise(display)))
            }
            (event @ (Event::ClearOutput { .. } | Event::CellNumber(_)), _) => {
                spend(&mut self.display_bytes_left, link::LEAST_DISPLAY_COST).map(|()| event)
            }
            (Event::Attached, _) if std::mem::take(&mut self.expects_attached) => {
                Ok(Event::Attached)
            }
            (Event::Progress(_) | Event::Attached | Event::ToolCall(_), _) => {
                Err("a message in emberd's own name")
            }
            (Event::Unknown, _) => Err("an event of an unknown kind"),
        }
    }

    /// A client that reads slowly does not use up the agent's time, but cannot keep a sandbox for ever.
    async fn send(&mut self, event: Event) {
        let is_empty = matches!(&event, Event::Stdout(it) | Event::Stderr(it) if it.is_empty());
        let is_file = matches!(event, Event::FileData(_));
        if let Some(reading_time) = self.reading_time.filter(|_| !is_empty) {
            let (began, mut sending) = (Instant::now(), pin!(self.events.send(event)));
            let read = async {
                if self.cancel.run_until_cancelled(&mut sending).await.is_some() {
                    return Some(reading_time.saturating_sub(began.elapsed()));
                }
                let (began, reading_time) =
                    (Instant::now(), reading_time.min(READING_TIME_AFTER_CANCEL));
                let sent = timeout(reading_time, sending).await;
                sent.ok().map(|_| reading_time.saturating_sub(began.elapsed()))
            };
            // A client that is gone has cancelled the operation.
            let read = release_if_slow(self.limits.core, timeout(reading_time, read));
            self.reading_time = self.extension.await_client(read).await.ok().flatten();
            self.was_interrupted = self.cancel.is_cancelled();
            self.deadline += began.elapsed();
        }
        if self.reading_time.is_none() {
            self.has_cut_file |= is_file;
            self.cancel.cancel();
        }
    }

    /// Sends the output that was held back.
    pub(super) async fn finish(mut self, mut outcome: Outcome) -> Result<Outcome, Failure> {
        let streams: [fn(Vec<u8>) -> Event; 2] = [Event::Stdout, Event::Stderr];
        for (stream, event) in self.truncations.take().into_iter().flatten().zip(streams) {
            let (rest, truncated) = stream.finish();
            outcome.truncated |= truncated;
            for chunk in rest.chunks(CHUNK) {
                self.send(event(chunk.to_vec())).await;
            }
        }
        if let Some(value) = self.limits.output_bytes.filter(|_| outcome.truncated) {
            outcome.limits_hit.push(LimitHit { limit: Limit::Output, value });
        }
        match self.reading_time {
            Some(_) => Ok(outcome),
            None if self.was_interrupted && !self.has_cut_file => {
                Ok(Outcome { truncated: true, ..outcome })
            }
            None => Err(Failure::invalid("the client did not read the output in time")),
        }
    }
}

#[cfg(test)]
mod tests {
    use emberd_proto::api::Status;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_reads_at_a_trickle_is_given_up() {
        let timeout = Duration::from_secs(1);
        let job_limits = JobLimits { timeout, cpu_timeout: None, memory_bytes: 1 };
        let limits = OperationLimits { job_limits, file_bytes: 1, output_bytes: None, core: None };
        let ((events, mut client), cancel) = (mpsc::channel(1), CancellationToken::new());
        tokio::spawn(async move {
            while client.recv().await.is_some() {
                tokio::time::sleep(Duration::from_secs(7)).await;
            }
        });
        let (extension, began) = (Extension::default(), Instant::now());
        let mut delivery = Delivery::new(&limits, &events, &cancel, &extension);
        for _ in 0..1000 {
            delivery.send(Event::Stdout(vec![0])).await;
        }
        assert!(cancel.is_cancelled() && began.elapsed() <= READING_TIME + timeout);
        assert!(delivery.finish(Outcome::new(Status::Ok)).await.is_err());
    }
}
