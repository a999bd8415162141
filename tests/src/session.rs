//! Sessions, seen through [`Client`] without `async`.

use std::future::pending;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use emberd_proto::session::{
    Cell, SessionInfo, SessionOptions, SessionReply, SessionRequest, State,
};
use emberd_proto::{Client, ClientError, Event, Failure, Output};
use tokio::sync::oneshot;

use crate::run::block_on;
use crate::{Daemon, PATIENCE, Ran};

type Answer = Result<(SessionReply, Output), Failure>;

/// A session, which is removed when this is dropped.
#[derive(Debug)]
pub struct Session {
    pub(crate) socket: PathBuf,
    pub id: String,
}

/// A cell that has ended.
#[derive(Debug, Clone)]
pub struct RanCell {
    ran: Ran,
    pub value: Option<String>,
    pub state: State,
    pub session_created: bool,
}

/// A cell in progress. Dropping it cancels the cell.
#[derive(Debug)]
pub struct RunningCell {
    cancel: oneshot::Sender<()>,
    printed: Receiver<()>,
    client: JoinHandle<Answer>,
}

fn ask(
    socket: &Path,
    request: SessionRequest,
    input: &[u8],
    mut watch: impl FnMut(&Event),
    cancel: impl Future<Output = ()>,
) -> Answer {
    let mut output = Output::default();
    let collect = |event| {
        watch(&event);
        output.push(event);
        Ok(())
    };
    let call =
        async { Client::connect(socket).await?.session(request, input, collect, cancel).await };
    match block_on(call) {
        Ok(reply) => Ok((reply, output)),
        Err(ClientError::Failed(failure)) => Err(failure),
        Err(error) => panic!("the daemon did not answer: {error:?}"),
    }
}

impl Daemon {
    pub fn ask(&self, request: SessionRequest) -> Answer {
        ask(self.socket(), request, b"", |_| {}, pending())
    }

    pub fn cell(&self, cell: Cell) -> Result<RanCell, Failure> {
        self.ask(SessionRequest::Execute(cell)).map(RanCell::new)
    }

    /// A new session of this profile.
    #[track_caller]
    pub fn session(&self, profile: &str) -> Session {
        let options = SessionOptions { profile: Some(profile.into()), ..SessionOptions::default() };
        self.try_session(options).expect("a session can be made")
    }

    pub fn try_session(&self, options: SessionOptions) -> Result<Session, Failure> {
        match self.ask(SessionRequest::Create { id: None, options })?.0 {
            SessionReply::Session(info) => {
                Ok(Session { socket: self.socket().into(), id: info.id })
            }
            other => panic!("{other:?} is no session"),
        }
    }

    #[track_caller]
    pub fn sessions(&self, include_ended: bool) -> Vec<SessionInfo> {
        match self.ask(SessionRequest::List { include_ended }) {
            Ok((SessionReply::Sessions(sessions), _)) => sessions,
            other => panic!("{other:?} is no list"),
        }
    }
}

impl Session {
    /// The session `id` of the same daemon.
    #[must_use]
    pub fn sibling(&self, id: String) -> Self {
        Self { socket: self.socket.clone(), id }
    }

    /// Sends the request that `request` makes of this session's id.
    pub fn ask(&self, request: impl FnOnce(String) -> SessionRequest, input: &[u8]) -> Answer {
        ask(&self.socket, request(self.id.clone()), input, |_| {}, pending())
    }

    /// Runs a cell to its end. Panics if emberd itself fails.
    #[track_caller]
    pub fn run(&self, code: &str) -> RanCell {
        self.try_run(code, None).expect("the cell has an outcome")
    }

    pub fn try_run(&self, code: &str, timeout: Option<Duration>) -> Result<RanCell, Failure> {
        self.ask(|id| execute(id, code, timeout), b"").map(RanCell::new)
    }

    /// Runs a cell, and from its first output reads nothing until `meanwhile` has returned.
    pub fn run_unread(&self, code: &str, meanwhile: impl FnOnce() + Send) -> RanCell {
        let mut meanwhile = Some(meanwhile);
        let stall = |_: &Event| {
            if let Some(meanwhile) = meanwhile.take() {
                thread::scope(|scope| _ = scope.spawn(meanwhile));
            }
        };
        let answer = ask(&self.socket, execute(self.id.clone(), code, None), b"", stall, pending());
        RanCell::new(answer.expect("the cell has an outcome"))
    }

    pub fn undo(&self) -> Result<RanCell, Failure> {
        self.ask(|id| SessionRequest::Undo { id }, b"").map(RanCell::new)
    }

    /// The value of a cell that must succeed.
    #[track_caller]
    pub fn eval(&self, code: &str) -> String {
        let cell = self.run(code);
        cell.ok();
        cell.value.unwrap_or_default()
    }

    pub fn start(&self, code: &str) -> RunningCell {
        let (socket, request) = (self.socket.clone(), execute(self.id.clone(), code, None));
        let ((cancel, cancelled), (sender, printed)) = (oneshot::channel(), mpsc::channel());
        let watch = move |event: &Event| {
            if matches!(event, Event::Stdout(_)) {
                let _ = sender.send(());
            }
        };
        let cancelled = async { cancelled.await.unwrap_or(()) };
        let client = thread::spawn(move || ask(&socket, request, b"", watch, cancelled));
        RunningCell { cancel, printed, client }
    }

    #[track_caller]
    pub fn info(&self) -> SessionInfo {
        match self.ask(|id| SessionRequest::Get { id }, b"") {
            Ok((SessionReply::Session(info), _)) => info,
            other => panic!("{other:?} is no session"),
        }
    }

    pub fn write(&self, path: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Result<(), Failure> {
        let (path, size) = (path.as_ref().to_vec(), Some(data.as_ref().len() as u64));
        self.ask(|id| SessionRequest::WriteFile { id, path, size }, data.as_ref()).map(drop)
    }

    pub fn read(&self, path: impl AsRef<[u8]>) -> Result<Vec<u8>, Failure> {
        let path = path.as_ref().to_vec();
        let (_, mut output) = self.ask(|id| SessionRequest::ReadFile { id, path }, b"")?;
        Ok(output.files.pop().and_then(|file| file.data).expect("a file with its data"))
    }

    /// The names of its files, sorted, as `escape_ascii` shows them.
    #[track_caller]
    pub fn files(&self) -> Vec<String> {
        let listed = self.ask(|id| SessionRequest::ListFiles { id, folder: None }, b"");
        let files = listed.expect("the files can be listed").1.files;
        let mut names: Vec<_> = files.iter().map(|it| it.path.escape_ascii().to_string()).collect();
        names.sort();
        names
    }
}

fn execute(id: String, code: &str, timeout: Option<Duration>) -> SessionRequest {
    SessionRequest::Execute(Cell { session: Some(id), create: None, code: code.into(), timeout })
}

impl Drop for Session {
    fn drop(&mut self) {
        // The session, or its daemon, may have ended already.
        let request = SessionRequest::Remove { id: self.id.clone(), force: true };
        let _ = block_on(async {
            let mut client = Client::connect(&self.socket).await?;
            client.session(request, tokio::io::empty(), |_| Ok(()), pending()).await
        });
    }
}

impl RanCell {
    fn new((reply, output): (SessionReply, Output)) -> Self {
        let SessionReply::Cell(cell) = reply else { panic!("{reply:?} is no cell") };
        let ran = Ran::new(cell.outcome, output);
        Self { ran, value: cell.value, state: cell.state, session_created: cell.session_created }
    }
}

impl Deref for RanCell {
    type Target = Ran;

    fn deref(&self) -> &Ran {
        &self.ran
    }
}

impl RunningCell {
    /// Waits until the cell has printed something.
    #[must_use]
    #[track_caller]
    pub fn once_it_prints(self) -> Self {
        self.printed.recv_timeout(PATIENCE).expect("the cell prints");
        self
    }

    #[track_caller]
    pub fn finish(self) -> RanCell {
        let answer = self.client.join().expect("the client does not panic");
        RanCell::new(answer.expect("the cell has an outcome"))
    }

    #[track_caller]
    pub fn cancel(self) -> RanCell {
        drop(self.cancel);
        Self { cancel: oneshot::channel().0, ..self }.finish()
    }
}
