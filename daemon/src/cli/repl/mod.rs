//! `emberd repl`

mod input;
mod source;

use std::fs::{self, File};
use std::future::pending;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use emberd_proto::api::{
    Cell, CellOutcome, ClientError, Complete, CreateSession, DescribeProfile, Event, FailureKind,
    Image, Operation, SessionOptions, State, Status, Undo,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::input::{Input, Question};
use super::tether::Tether;
use super::{report, stdio};
use crate::config::Sources;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The kind of sandbox to use
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Limit each cell's wall-clock time
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    timeout: Option<String>,
    /// Limit the memory
    #[arg(long, value_name = "MB", allow_negative_numbers = true)]
    memory: Option<String>,
    #[command(flatten)]
    folders: super::folders::Args,
    /// Save figures in this folder
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Keep no copy of the interpreter to roll back to, after a crash or `%undo`
    #[arg(long)]
    no_checkpoint: bool,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let flags = [("profile", args.profile), ("timeout", args.timeout), ("memory", args.memory)];
    let mut sources = Sources::with_flags(flags);
    let loaded = args.folders.load(&mut sources)?;
    let tether = Tether::open(&sources, &loaded).await?;
    let mut repl =
        Repl { tether, out: args.out, checkpoint: !args.no_checkpoint, is_interactive: false };
    let (mut id, profile) = repl.create().await?;
    let (asker, mut questions) = mpsc::channel(1);
    let mut input = Input::open(&loaded.settings.state_dir, asker)?;
    repl.is_interactive = input.is_terminal();
    if repl.is_interactive {
        repl.greet(profile).await?;
    }

    let (mut has_failed, mut had_checkpoint) = (false, true);
    loop {
        let typed;
        (input, typed) = repl.read(input, &mut questions, &id).await?;
        let Some(code) = typed else { break };
        if matches!(code.trim(), "exit" | "exit()" | "quit" | "quit()") {
            break;
        }
        repl.tether.renew().await?;
        let answer = if code.trim() == "%undo" {
            repl.ask(Undo { id: id.clone() }).await
        } else {
            repl.ask(Cell { session: Some(id.clone()), code, ..Cell::default() }).await
        };
        match answer {
            Ok(cell) => {
                has_failed |= !show(&cell)?;
                if let Some(why) = cell.no_checkpoint.as_ref().filter(|_| had_checkpoint) {
                    report::note(format!("a crash would now lose the variables: {why}"));
                }
                had_checkpoint = cell.no_checkpoint.is_none();
            }
            Err(ClientError::Failed(failure)) if repl.is_interactive => {
                report::note(&failure);
                if matches!(failure.kind, FailureKind::Expired | FailureKind::NotFound) {
                    (id, _) = repl.create().await?;
                    report::note("that did not run; this is a new, empty session");
                }
            }
            Err(error) => bail!(error),
        }
    }
    Ok(if has_failed && !repl.is_interactive { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

struct Repl {
    tether: Tether,
    out: PathBuf,
    checkpoint: bool,
    is_interactive: bool,
}

impl Repl {
    /// Makes a session, and returns its id and profile.
    async fn create(&mut self) -> Result<(String, String)> {
        let options = SessionOptions {
            idle_timeout: Some(Duration::MAX),
            checkpoint: self.checkpoint,
            ..SessionOptions::default()
        };
        let session = self.ask(CreateSession { id: None, options }).await?;
        Ok((session.id, session.profile))
    }

    /// Reads a cell on another thread, and meanwhile completes the names in it.
    async fn read(
        &mut self,
        mut input: Input,
        questions: &mut mpsc::Receiver<Question>,
        id: &str,
    ) -> Result<(Input, Option<String>)> {
        let mut reading =
            tokio::task::spawn_blocking(move || input.next_cell().map(|it| (input, it)));
        loop {
            tokio::select! {
                read = &mut reading => return read?,
                Some((typed, answer)) = questions.recv() => {
                    let found = self.tether.client.ask(Complete { id: id.into(), typed }).await;
                    let _ = answer.send(found.map(|it| it.names).unwrap_or_default());
                }
            }
        }
    }

    async fn greet(&mut self, profile: String) -> Result<()> {
        let profile = self.ask(DescribeProfile { profile: Some(profile) }).await?;
        let (python, name) = (profile.python_version, profile.name);
        report::note(format!("Python {python} in a sandbox, profile {name}. Ctrl-D leaves."));
        for folder in profile.folders {
            report::note(format!("it sees {folder}"));
        }
        Ok(())
    }

    /// Shows events as they come. At a terminal, Ctrl-C cancels the request.
    async fn ask<O: Operation>(&mut self, request: O) -> Result<O::Reply, ClientError> {
        let mut request = request.into();
        self.tether.defaults.apply(&mut request);
        let interrupts = self.is_interactive.then(|| signal(SignalKind::interrupt()));
        let interrupts = interrupts.transpose().map_err(ClientError::Input)?;
        let cancel = async {
            let Some(mut interrupts) = interrupts else { return pending().await };
            interrupts.recv().await;
            // The terminal has echoed `^C`.
            let _ = complain(b"\n");
        };
        let mut is_mid_line = false;
        let on_event = |event| {
            if let Event::Stdout(bytes) | Event::Stderr(bytes) = &event {
                is_mid_line = !bytes.ends_with(b"\n");
            }
            show_event(event, &self.out)
        };
        let reply = self.tether.client.call(request, tokio::io::empty(), on_event, cancel).await;
        // The prompt would wipe an unfinished line.
        if is_mid_line && self.is_interactive {
            complain(b"\n").map_err(ClientError::Output)?;
        }
        reply?.try_into().or(Err(ClientError::Unexpected))
    }
}

fn complain(text: &[u8]) -> io::Result<()> {
    stdio::write_all(io::stderr().as_fd(), text)
}

fn show_event(event: Event, out: &Path) -> io::Result<()> {
    match event {
        Event::Stdout(bytes) => stdio::print(bytes)?,
        Event::Stderr(bytes) => complain(&bytes)?,
        Event::Progress(line) => report::note(line),
        Event::Image(image) => match save(&image, out) {
            Ok(path) => report::note(format!("saved {}", path.display())),
            Err(error) => report::note(format!("cannot save a figure: {error:#}")),
        },
        _ => {}
    }
    Ok(())
}

/// Shows a cell's value or error, and returns whether it succeeded.
fn show(cell: &CellOutcome) -> io::Result<bool> {
    let outcome = &cell.outcome;
    if let Some(value) = &cell.value {
        stdio::print(format!("{value}\n"))?;
    }
    let traceback = outcome.error.as_ref().map_or(&[][..], |error| &error.traceback);
    traceback.iter().try_for_each(|line| complain(format!("{line}\n").as_bytes()))?;
    outcome.limits_hit.iter().for_each(report::note);
    if outcome.status != Status::Ok && traceback.is_empty() && outcome.limits_hit.is_empty() {
        match &outcome.error {
            Some(error) => report::note(format!("{}: {}", error.name, error.message)),
            None => report::note(format!("the cell ended with code {}", outcome.exit_code())),
        }
    }
    match cell.state {
        State::Kept => {}
        State::RolledBack => report::note("the variables are as before that cell; files are not"),
        State::Lost => report::note("Python ended, so the variables are gone"),
    }
    Ok(outcome.status == Status::Ok)
}

/// Writes `image` under the first name that is free.
fn save(image: &Image, folder: &Path) -> Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
    // The sandbox names the format, and must not choose any other kind of file.
    let extension =
        ["jpeg", "svg"].into_iter().find(|known| *known == image.format).unwrap_or("png");
    let mut number = 0;
    loop {
        number += 1;
        let path = folder.join(format!("figure-{number}.{extension}"));
        match File::create_new(&path).and_then(|mut file| file.write_all(&image.data)) {
            Ok(()) => return Ok(path),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error).with_context(|| path.display().to_string()),
        }
    }
}
