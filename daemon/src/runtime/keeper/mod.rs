//! The keeper: a small process that keeps sessions' containers from one daemon to the next.
//!
//! A daemon gives it a copy of each such container's [`Lifeline`]. When the daemon goes, the keeper
//! freezes them, and destroys them unless another comes in time. If both go, the lifelines close and
//! the agents exit. So nothing listens in a container, and the only way to one is the keeper's socket,
//! in the daemon's private folder.

mod messages;
mod process;

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use parking_lot::Mutex;

use self::messages::{Answer, Request};
pub use self::process::run;
use super::{Lifeline, Location, descriptors};

const NAME: &str = "emberd-keeper";
const SOCKET: &str = "keeper.sock";
/// A keeper only reads while it has a daemon, so one that takes longer is stuck.
const SEND_TIME: Duration = Duration::from_secs(10);
/// It may be waiting for an engine.
const ANSWER_TIME: Duration = Duration::from_mins(2);

/// A daemon's side of its keeper, which is started when there first is something to hold.
pub struct Keeper {
    folder: File,
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Connection>,
    /// Whether a keeper has been lost, with all that it held.
    has_forgotten: bool,
    has_ended: bool,
}

struct Connection {
    socket: UnixStream,
    pid: Pid,
}

impl Keeper {
    /// Also returns what an earlier daemon's keeper holds. Blocks while that is freezing containers.
    pub fn open(folder: &Path, timeout: Duration) -> io::Result<(Self, HashMap<String, Lifeline>)> {
        let keeper = Self { folder: File::open(folder)?, timeout, state: Mutex::default() };
        let mut held = HashMap::new();
        match UnixStream::connect(keeper.address()).and_then(|socket| list(socket, &mut held)) {
            Ok(connection) => keeper.state.lock().connection = Some(connection),
            // It is alive, and would destroy whatever we took over.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(io::Error::other(format!(
                    "the process {NAME} does not answer; kill it"
                )));
            }
            Err(_) => held.clear(),
        }
        Ok((keeper, held))
    }

    /// Whether a keeper listens in `folder`.
    pub fn is_running(folder: &Path) -> bool {
        File::open(folder).is_ok_and(|folder| UnixStream::connect(address(&folder)).is_ok())
    }

    /// Has it keep the container at `location` alive and `files` open. The first is the lifeline.
    pub fn hold(&self, key: &str, location: &Location, files: &[BorrowedFd]) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.connection.is_none() && !state.has_ended {
            state.connection = Some(self.start()?);
        }
        let (key, location) = (key.into(), location.clone().into());
        state.send(&Request::Hold { key, location, timeout: self.timeout }, files)
    }

    pub fn release(&self, key: &str) {
        // A keeper that is lost holds nothing.
        let _ = self.state.lock().send(&Request::Release { key: key.into() }, &[]);
    }

    /// Whether everything has to be held again. It says so once for each keeper that is lost.
    pub fn has_forgotten(&self) -> bool {
        let mut state = self.state.lock();
        if state.connection.as_ref().is_some_and(|it| descriptors::has_hung_up(&it.socket)) {
            state.lose();
        }
        std::mem::take(&mut state.has_forgotten)
    }

    /// Has it destroy what it holds, and blocks until it has exited.
    pub fn end(&self) {
        let mut state = self.state.lock();
        state.has_ended = true;
        let _ = state.send(&Request::End, &[]);
        let connection = state.connection.take();
        drop(state);
        if let Some(Connection { mut socket, pid }) = connection
            && socket.read(&mut [0]).is_ok()
        {
            reap(pid);
        }
        let _ = fs::remove_file(self.address());
    }

    fn address(&self) -> PathBuf {
        address(&self.folder)
    }

    fn start(&self) -> io::Result<Connection> {
        let address = self.address();
        let _ = fs::remove_file(&address);
        let listener = UnixListener::bind(&address)?;
        fs::set_permissions(&address, Permissions::from_mode(0o600))?;
        let socket = with_timeouts(UnixStream::connect(&address)?)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).arg("keep").current_dir("/").env_clear();
        // They say how to reach an engine over the network.
        command
            .envs(std::env::vars_os().filter(|it| it.0.as_encoded_bytes().starts_with(b"DOCKER_")));
        command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Connection { socket, pid: Pid::from_raw(command.spawn()?.id().cast_signed()) })
    }
}

impl State {
    fn send(&mut self, request: &Request, files: &[BorrowedFd]) -> io::Result<()> {
        let Some(connection) = &self.connection else { return Ok(()) };
        messages::send(&connection.socket, request, files).inspect_err(|_| self.lose())
    }

    fn lose(&mut self) {
        let Some(Connection { socket, pid }) = self.connection.take() else { return };
        tracing::warn!("the keeper was lost; another takes its place");
        // One that is alive would take the close for this daemon's death, and freeze its sessions.
        if !descriptors::has_hung_up(&socket)
            || waitpid(pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
        {
            let _ = kill(pid, Signal::SIGKILL);
            reap(pid);
        }
        self.has_forgotten = true;
    }
}

/// The real path may be longer than a socket's address can be.
fn address(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into()
}

fn with_timeouts(socket: UnixStream) -> io::Result<UnixStream> {
    socket.set_write_timeout(Some(SEND_TIME))?;
    socket.set_read_timeout(Some(ANSWER_TIME))?;
    Ok(socket)
}

fn list(socket: UnixStream, held: &mut HashMap<String, Lifeline>) -> io::Result<Connection> {
    let socket = with_timeouts(socket)?;
    messages::send(&socket, &Request::List, &[])?;
    loop {
        match messages::receive(&socket)? {
            (Answer::Held { key }, mut files) => {
                held.extend(files.pop().map(|lifeline| (key, UnixStream::from(lifeline).into())));
            }
            (Answer::Done { pid }, _) => return Ok(Connection { socket, pid: Pid::from_raw(pid) }),
        }
    }
}

/// Waits for a keeper that is exiting. It fails at once for one that another daemon started.
fn reap(pid: Pid) {
    let _ = waitpid(pid, None);
}
