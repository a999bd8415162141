//! Scripts that are running or have run, seen through [`Client`] without `async`.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use emberd_proto::{Client, ClientError, Event, Limit, Outcome, Output, Script, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::oneshot;

use crate::PATIENCE;

/// Waits for `future`, and panics if it outlasts [`PATIENCE`].
#[track_caller]
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let bounded = async { tokio::time::timeout(PATIENCE, future).await };
    runtime.expect("a runtime").block_on(bounded).expect("the daemon answers in time")
}

/// A [`Script`], or just its code.
pub trait IntoScript {
    fn into_script(self) -> Script;
}

impl IntoScript for Script {
    fn into_script(self) -> Script {
        self
    }
}

impl IntoScript for &str {
    fn into_script(self) -> Script {
        Script::new(self)
    }
}

impl IntoScript for String {
    fn into_script(self) -> Script {
        Script::new(self)
    }
}

/// A script that has ended.
#[derive(Debug, Clone)]
pub struct Ran {
    pub outcome: Outcome,
    /// Exact, where `stdout` and `stderr` are lossy.
    pub output: Output,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub(crate) fn new(outcome: Outcome, output: Output) -> Self {
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        Self { outcome, output, stdout, stderr }
    }

    /// The stdout of a script that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> &str {
        &self.ended(Status::Ok).stdout
    }

    /// Asserts the status.
    #[track_caller]
    pub fn ended(&self, status: Status) -> &Self {
        assert_eq!(self.outcome.status, status, "{self}");
        self
    }

    /// The value of `limit`, if the script met it.
    pub fn hit(&self, limit: Limit) -> Option<u64> {
        self.outcome.limits_hit.iter().find(|hit| hit.limit == limit).map(|hit| hit.value)
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { outcome, stdout, stderr, .. } = self;
        write!(formatter, "{outcome:?}\n--- stdout\n{stdout:.4000}\n--- stderr\n{stderr:.4000}")
    }
}

/// A script in progress. Its output is read only on demand, so leaving it alone stalls the reader.
/// Dropping it cancels the script.
#[derive(Debug)]
pub struct Running {
    stdin: Option<DuplexStream>,
    cancel: Option<oneshot::Sender<()>>,
    events: Receiver<Event>,
    client: JoinHandle<Result<Outcome, ClientError>>,
    unread: Output,
}

impl Running {
    pub(crate) fn start(socket: PathBuf, script: Script) -> Self {
        let (stdin, later_input) = tokio::io::duplex(1 << 16);
        let (cancel, cancelled) = oneshot::channel();
        let (sender, events) = mpsc::sync_channel(0);
        let client = thread::spawn(move || {
            let (request, input) = script.into_parts();
            let input = input.as_slice().chain(later_input);
            let deliver = |event| sender.send(event).map_err(|_| io::ErrorKind::BrokenPipe.into());
            block_on(async {
                let cancelled = async { cancelled.await.unwrap_or(()) };
                let mut client = Client::connect(socket).await?;
                client.run_streaming(request, input, deliver, cancelled).await
            })
        });
        Self { stdin: Some(stdin), cancel: Some(cancel), events, client, unread: Output::default() }
    }

    /// The next line of stdout, without its newline.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        loop {
            if let Some(end) = self.unread.stdout.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.unread.stdout.drain(..=end).collect();
                return String::from_utf8_lossy(&line[..end]).into_owned();
            }
            let more = self.receive();
            assert!(more, "no line came: {}", String::from_utf8_lossy(&self.unread.stderr));
        }
    }

    pub fn write_line(&mut self, line: &str) {
        let stdin = self.stdin.as_mut().expect("stdin is open");
        block_on(stdin.write_all(format!("{line}\n").as_bytes())).expect("the script is running");
    }

    /// Closes stdin and waits for the end. Lines that were read are not in the result.
    #[track_caller]
    pub fn finish(self) -> Ran {
        self.try_finish().expect("the run has an outcome")
    }

    /// As [`Self::finish`], for a run that may get no outcome.
    pub fn try_finish(mut self) -> Result<Ran, ClientError> {
        self.stdin = None;
        self.collect()
    }

    /// Cancels the script and waits for the end.
    #[track_caller]
    pub fn cancel(mut self) -> Ran {
        self.cancel = None;
        self.collect().expect("the run has an outcome")
    }

    fn collect(mut self) -> Result<Ran, ClientError> {
        while self.receive() {}
        let outcome = self.client.join().expect("the client does not panic")?;
        Ok(Ran::new(outcome, self.unread))
    }

    /// Takes one event. False once there are no more.
    fn receive(&mut self) -> bool {
        let event = self.events.recv_timeout(PATIENCE);
        assert_ne!(event, Err(RecvTimeoutError::Timeout), "the script went silent");
        event.map(|event| self.unread.push(event)).is_ok()
    }
}
