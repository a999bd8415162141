//! What a session can go back to, and going back to it.
//!
//! After each answer the runner forks a dormant copy of itself and names it (`checkpoint.py`). A
//! runner can name any process of its sandbox, which gains it the copy's allowance and no more.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use emberd_proto::units::KIB;
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};
use rustix::process::{Pid, Signal};
use tokio::time::{sleep, timeout};

use crate::duties::Duty;
use crate::message;
use crate::meter::{field, reread};
use crate::sandbox::{Attendant, Sandbox, lock};

const WAKE: Signal = Signal::POWER;
/// How long the old copy outlives its use, so that its exit does not delay a quick cell.
const REPRIEVE: Duration = Duration::from_millis(1);
const TAKEOVER_TIME: Duration = Duration::from_secs(3);

/// The interpreter as it was before the last cell.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Point {
    /// There has been no cell since the session began, or since the last undo.
    #[default]
    None,
    /// A new interpreter.
    Blank,
    /// The runner has yet to name its copy.
    Awaited,
    /// By its id in the sandbox.
    Copy(Pid),
    /// The session has been rolled back to it.
    Reached,
    /// No copy was kept, for this reason.
    Absent(&'static str),
}

pub(crate) struct Checkpoints {
    proc: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    point: Point,
    /// Earlier copies, until their pages are free.
    discarded: Vec<Pid>,
    /// What the copy alone held at the last look. It only grows.
    held_bytes: u64,
    next_look: Option<Instant>,
}

impl Checkpoints {
    pub(crate) fn new(proc: OwnedFd) -> Self {
        Self { proc, state: Mutex::default() }
    }

    pub(crate) fn point(&self) -> Point {
        lock(&self.state).point
    }

    pub(crate) fn copy(&self) -> Option<Pid> {
        let Point::Copy(pid) = self.point() else { return None };
        Some(pid)
    }

    pub(crate) fn set(&self, point: Point) {
        let mut state = lock(&self.state);
        (state.point, state.held_bytes) = (point, 0);
    }

    /// Takes the runner's word for its copy, and returns whether that was awaited.
    pub(crate) fn hear(&self, word: &[u8]) -> bool {
        let point = match message::number(word) {
            Ok(pid @ 2..) => Pid::from_raw(pid).map_or(Point::Awaited, Point::Copy),
            _ => Point::Absent(obstacle(word)),
        };
        let is_awaited = self.point() == Point::Awaited;
        if is_awaited {
            self.set(point);
        }
        is_awaited
    }

    /// `used`, less the pages that only copies hold. Their allowance is as large as `limit`.
    /// Counting them takes milliseconds, so it is put off until the verdict depends on it.
    pub(crate) fn discount(&self, used: u64, limit: u64) -> u64 {
        let copy = self.copy();
        let mut state = lock(&self.state);
        let beyond_copies = |held: u64| used.saturating_sub(held.min(limit));
        if beyond_copies(state.held_bytes) > limit {
            let began = Instant::now();
            // One that has only just gone may have been counted in `used`.
            let had_discarded = !state.discarded.is_empty();
            state.discarded.retain(|&pid| self.lives(pid));
            if had_discarded || state.next_look.is_some_and(|due| began < due) {
                return beyond_copies(limit).max(limit);
            }
            state.held_bytes = copy.and_then(|pid| self.private_bytes(pid)).unwrap_or(0);
            // What the copy has mapped decides how long that takes, and the agent has other work.
            state.next_look = Some(began + 10 * began.elapsed());
        }
        beyond_copies(state.held_bytes)
    }

    pub(crate) fn lives(&self, pid: Pid) -> bool {
        statat(&self.proc, pid.to_string(), AtFlags::empty()).is_ok()
    }

    fn private_bytes(&self, pid: Pid) -> Option<u64> {
        let path = format!("{pid}/smaps_rollup");
        let rollup = File::from(openat(&self.proc, path, OFlags::CLOEXEC, Mode::empty()).ok()?);
        Some(field(&reread(&rollup).ok()?, "Private_Dirty:")? * KIB)
    }
}

fn obstacle(word: &[u8]) -> &'static str {
    match word {
        b"threads" => "other threads were running",
        b"children" => "a child process was running",
        b"descriptors" => "a socket, a pipe or a deleted file was open",
        b"mappings" => "shared memory was mapped",
        _ => "no process could be spared for the copy",
    }
}

/// Gives up the point before the last cell, for the one before the cell that is about to run.
pub(crate) fn advance(sandbox: &Arc<Sandbox>, is_blank: bool) {
    let checkpoints = &sandbox.checkpoints;
    if let Some(old) = checkpoints.copy() {
        let mut state = lock(&checkpoints.state);
        state.discarded.retain(|&pid| pid != old && checkpoints.lives(pid));
        state.discarded.push(old);
        let sandbox = Arc::downgrade(sandbox);
        tokio::spawn(async move {
            sleep(REPRIEVE).await;
            sandbox.upgrade().inspect(|sandbox| sandbox.command(Duty::Signal(old, Signal::KILL)));
        });
    }
    checkpoints.set(if is_blank { Point::Blank } else { Point::Awaited });
}

/// Puts the interpreter back to before the last cell, or says why it is lost. The sandbox's other
/// processes must have been killed.
pub(crate) async fn roll_back(
    sandbox: &Sandbox,
    attendant: &mut Attendant,
) -> Result<(), &'static str> {
    let reached = match sandbox.checkpoints.point() {
        Point::Blank => Ok(()),
        Point::Copy(copy) => match timeout(TAKEOVER_TIME, wake(sandbox, attendant, copy)).await {
            Ok(Ok(())) => {
                sandbox.checkpoints.set(Point::Reached);
                return Ok(());
            }
            _ => Err("its copy was killed"),
        },
        Point::Absent(why) => Err(why),
        Point::None | Point::Awaited | Point::Reached => Err("it died before it was copied"),
    };
    sandbox.checkpoints.set(reached.map_or_else(Point::Absent, |()| Point::Reached));
    sandbox.kill_processes();
    attendant.is_lost = true;
    reached
}

async fn wake(sandbox: &Sandbox, attendant: &mut Attendant, copy: Pid) -> Result<()> {
    sandbox.await_only(1).await?;
    attendant.meter.follow(sandbox.adopt(copy).await?)?;
    attendant.drop_unread();
    sandbox.command(Duty::Signal(copy, WAKE));
    attendant.control.next().await?.context("the copy has died")?.expect(b"ready").map(drop)
}
