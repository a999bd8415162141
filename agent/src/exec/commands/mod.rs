//! A session's commands, and the executor that they are forked from.

mod command;
mod output;
mod stdio;

use std::sync::{Arc, Mutex};

use emberd_proto::api::{CommandInfo, Failure, FailureKind};
use rustix::process::RawPid;
use tokio::task::JoinSet;

pub(crate) use self::command::{Command, Reader, State, Stop};
pub(crate) use self::output::Stream;
pub(crate) use self::stdio::Stdio;
use super::sync::lock;
use crate::confine::ConfinedExecutor;

const MAX_RUNNING: usize = 48;
/// With those that have ended.
const MAX_KEPT: usize = 64;
/// How much output is kept of one command, and of all together.
const MAX_OUTPUT: usize = 1 << 20;
const MAX_ALL_OUTPUT: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct Commands {
    /// Held while a command or an executor is started.
    pub(crate) starting: tokio::sync::Mutex<()>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    executor: Option<Arc<ConfinedExecutor>>,
    /// Oldest first.
    commands: Vec<Arc<Command>>,
    started: u64,
    /// How many times processes were killed for the memory limit, and the latest of those.
    memory_kills: u64,
    dying: Vec<RawPid>,
    was_used: bool,
    /// How many times memory was to be freed since the session was last within its limit.
    attempts_to_free: u32,
    /// They end with the sandbox.
    tasks: JoinSet<()>,
}

impl Commands {
    /// The latest executor, which may have died. There is none before the first use.
    pub(crate) fn executor(&self) -> Option<Arc<ConfinedExecutor>> {
        lock(&self.table).executor.clone()
    }

    pub(crate) fn set_executor(&self, executor: &Arc<ConfinedExecutor>) {
        if let Some(old) = lock(&self.table).executor.replace(executor.clone()) {
            executor.forbidden_calls.inherit(&old.forbidden_calls);
        }
    }

    pub(crate) fn running(&self) -> Vec<Arc<Command>> {
        lock(&self.table).commands.iter().filter(|it| it.is_running()).cloned().collect()
    }

    /// The processes from which all of the commands' descend. A monitor may outlive its executor.
    pub(crate) fn roots(&self) -> Vec<RawPid> {
        let monitors = self.running().into_iter().map(|command| command.monitor);
        monitors.chain(self.executor().map(|it| it.pid_in_sandbox)).collect()
    }

    /// The id for a new command, if there is room for one.
    pub(crate) fn next_id(&self) -> Result<String, Failure> {
        if self.running().len() >= MAX_RUNNING {
            let message =
                format!("the session is running {MAX_RUNNING} commands, which is the most");
            return Err(Failure::new(FailureKind::Busy, message));
        }
        let mut table = lock(&self.table);
        table.started += 1;
        Ok(format!("cmd-{}", table.started))
    }

    pub(crate) fn insert(&self, command: Arc<Command>) {
        let commands = &mut lock(&self.table).commands;
        commands.retain(|it| it.is_running() || it.info.is_background);
        if commands.len() >= MAX_KEPT
            && let Some(oldest) = commands.iter().position(|it| !it.is_running())
        {
            commands.remove(oldest);
        }
        commands.push(command);
        let limit = MAX_OUTPUT.min(MAX_ALL_OUTPUT / commands.len());
        for command in commands {
            command.state.send_modify(|state| state.output.set_limit(limit));
        }
    }

    pub(crate) fn list(&self) -> Vec<CommandInfo> {
        let table = lock(&self.table);
        let listed = table.commands.iter().filter(|it| it.is_running() || it.info.is_background);
        listed.map(|command| command.current_info()).collect()
    }

    /// The command with this id, or the latest with this pid.
    pub(crate) fn find(&self, name: &str) -> Result<Arc<Command>, Failure> {
        let is_it =
            |it: &&Arc<Command>| it.info.command_id == name || name.parse() == Ok(it.info.pid);
        let found = lock(&self.table).commands.iter().rfind(is_it).cloned();
        found.ok_or_else(|| {
            let failure =
                Failure::new(FailureKind::NotFound, format!("there is no command {name:?}"));
            Failure { errno: Some("ESRCH".into()), ..failure }
        })
    }

    pub(crate) fn note_memory_kill(&self, processes: Vec<RawPid>) {
        let mut table = lock(&self.table);
        table.memory_kills += 1;
        (table.dying, table.was_used) = (processes, true);
    }

    pub(crate) fn memory_kills(&self) -> u64 {
        lock(&self.table).memory_kills
    }

    /// Whether the last sample may have counted a process that was killed for its memory. That is
    /// so until one call after the process has gone, since it may go between a sample and this call.
    pub(crate) fn is_freeing_memory(&self, exists: impl Fn(RawPid) -> bool) -> bool {
        let dying = &mut lock(&self.table).dying;
        let were_dying = !dying.is_empty();
        dying.retain(|&pid| exists(pid));
        were_dying
    }

    /// Counts an attempt to free memory, and returns its number.
    pub(crate) fn note_attempt_to_free(&self) -> u32 {
        let attempts = &mut lock(&self.table).attempts_to_free;
        *attempts = attempts.saturating_add(1);
        *attempts
    }

    pub(crate) fn attempts_to_free(&self) -> u32 {
        lock(&self.table).attempts_to_free
    }

    pub(crate) fn forget_attempts_to_free(&self) {
        lock(&self.table).attempts_to_free = 0;
    }

    pub(crate) fn note_use(&self) {
        lock(&self.table).was_used = true;
    }

    /// Whether a worker has been started or killed since this was last asked.
    pub(crate) fn take_use(&self) -> bool {
        std::mem::take(&mut lock(&self.table).was_used)
    }

    pub(crate) fn task_count(&self) -> usize {
        lock(&self.table).tasks.len()
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let tasks = &mut lock(&self.table).tasks;
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }
}
