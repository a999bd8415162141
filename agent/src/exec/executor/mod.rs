//! The executor: this program again, running inside a sandbox with only the sandbox's rights.
//!
//! It forks a worker for each command and each file operation, so all of a sandbox's commands are in
//! one Landlock domain and can signal each other. The user's code can stop, kill or replace any of
//! these processes, so nothing in this folder is a guard and the agent trusts none of it.

pub(super) mod archive;
mod attributes;
mod fs;
pub(crate) mod messages;
mod monitor;
mod paths;
mod scratch;
mod transfer;
mod watch;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use emberd_proto::codec;
use rustix::process::{getpid, set_child_subreaper};
use rustix::thread::UnshareFlags;

use self::messages::{FromWorker, Task};
use crate::confine::socket::{self, Answer};
use crate::confine::{executor, sys};

pub(crate) fn is_called() -> bool {
    std::env::args_os().next().is_some_and(|name| name == executor::NAME)
}

/// Each packet on stdin asks for a worker. It has the worker's socket, and a command's streams.
pub(crate) fn main() -> Result<()> {
    let agent = rustix::stdio::stdin();
    sys::block_all_signals();
    sys::reap_children_automatically();
    // What a command leaves running stays below this process, apart from what cells start.
    set_child_subreaper(Some(getpid()))?;
    socket::send(agent, &Answer::Ok(()), &[])?;
    loop {
        let ((), mut streams) = socket::receive(agent)?;
        let worker = UnixStream::from(streams.pop().context("no socket was sent")?);
        match sys::fork(UnshareFlags::empty()) {
            Ok(Some(_)) => {}
            Ok(None) => {
                return Ok(work(&worker, streams).or_else(|it| FromWorker::from(it).send(&worker))?);
            }
            Err(error) => _ = FromWorker::from(error).send(&worker),
        }
    }
}

fn work(mut agent: &UnixStream, streams: Vec<OwnedFd>) -> io::Result<()> {
    // Closes the executor's socket, so that the agent notices if the executor dies.
    rustix::stdio::dup2_stdin(rustix::stdio::stdout())?;
    FromWorker::Forked(getpid().as_raw_pid()).send(agent)?;
    match codec::read_blocking(&mut agent).map_err(io::Error::other)? {
        Task::Command(program) => monitor::run(program, streams, agent),
        Task::Watch { path, recursive } => watch::run(&path, recursive, agent),
        Task::Fs { operation, disk_bytes, own_folders } => {
            fs::perform(operation, disk_bytes, &own_folders, agent)?.send(agent)
        }
    }
}
