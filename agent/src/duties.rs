//! What a sandbox's PID 1 does once the sandbox is built. That is its init, or the agent where the
//! container is the sandbox.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};

use crate::message::{self, Packets};
use crate::sys;

/// Ids are those in the sandbox.
#[derive(Clone, Copy)]
pub(crate) enum Duty {
    Signal(Pid, Signal),
    SignalEveryone(Signal),
    KillEveryoneBut(Pid),
}

impl Duty {
    /// Fails where nobody is left to signal, or where the host forbids it.
    pub(crate) fn perform(self) -> rustix::io::Result<()> {
        match self {
            Self::Signal(pid, signal) => process::kill_process(pid, signal),
            // `kill(-1, ...)`, which spares the caller.
            Self::SignalEveryone(signal) => process::kill_process_group(Pid::INIT, signal),
            Self::KillEveryoneBut(spared) => {
                // Or they could fork faster than they are listed.
                let stopped = Self::SignalEveryone(Signal::STOP).perform();
                // Twice, since a fork that had begun may end after the first listing.
                for entry in (0..2).flat_map(|_| fs::read_dir("/proc")).flatten().flatten() {
                    if let Ok(pid) = parse_pid(entry.file_name().as_encoded_bytes())
                        && !pid.is_init()
                    {
                        let signal = if pid == spared { Signal::CONT } else { Signal::KILL };
                        _ = Self::Signal(pid, signal).perform();
                    }
                }
                stopped
            }
        }
    }

    pub(crate) fn send(self, init: &Packets) {
        let (name, pid, signal) = match self {
            Self::Signal(pid, signal) => ("signal", pid, signal),
            Self::SignalEveryone(signal) => ("everyone", Pid::INIT, signal),
            Self::KillEveryoneBut(pid) => ("spare", pid, Signal::KILL),
        };
        let (pid, signal) = (pid.to_string(), signal.as_raw().to_string());
        // An init that is gone has no processes left to signal.
        let _ = init.send(&[name, &pid, &signal].map(str::as_bytes), &[]);
    }

    fn parse(fields: &[&[u8]]) -> Result<Self> {
        let [name, pid, signal] = *fields else { bail!("the order is unknown") };
        let signal = Signal::from_named_raw(message::number(signal)?).context("no such signal")?;
        Ok(match name {
            b"signal" => Self::Signal(parse_pid(pid)?, signal),
            b"everyone" => Self::SignalEveryone(signal),
            _ => Self::KillEveryoneBut(parse_pid(pid)?),
        })
    }
}

fn parse_pid(field: &[u8]) -> Result<Pid> {
    Pid::from_raw(message::number(field)?).context("no process has that id")
}

/// An init's life from then on: it obeys the agent until that hangs up, and reaps orphans.
pub(crate) fn serve(agent: BorrowedFd) -> Result<()> {
    let exits = sys::watch_children()?;
    // An orphan that has become the runner, and where to report its end.
    let mut heir: Option<(Pid, OwnedFd)> = None;
    loop {
        let mut ready = [PollFd::new(&agent, PollFlags::IN), PollFd::new(&exits, PollFlags::IN)];
        poll(&mut ready, None)?;
        if ready[0].revents().is_empty() {
            rustix::io::read(&exits, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if let Some((_, socket)) = heir.take_if(|(heir, _)| *heir == pid) {
                    let status = status.as_raw().to_string();
                    let _ = message::send(socket.as_fd(), &[b"exited", status.as_bytes()], &[]);
                }
            }
            continue;
        }
        let mut order = message::receive(agent)?;
        match (&order.message.fields()[..], order.descriptors.pop()) {
            ([b"adopt", pid], Some(socket)) => {
                let pid = parse_pid(pid)?;
                // Closing the socket says that there is no such process.
                if let Ok(handle) = process::pidfd_open(pid, PidfdFlags::empty()) {
                    let _ = message::send(socket.as_fd(), &[b"adopted"], &[handle.as_fd()]);
                    heir = Some((pid, socket));
                }
            }
            ([b"sync"], socket) => drop(socket),
            (fields, _) => _ = Duty::parse(fields)?.perform(),
        }
    }
}
