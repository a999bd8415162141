//! `emberd shell`

use std::future::pending;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use emberd_proto::api::{
    Client, Command, CreateSession, FollowCommand, Request, ResizeTerminal, SessionInfo,
    SessionOptions, SignalCommand, StartCommand, TerminalSize, WriteStdin,
};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

use super::session;
use crate::cli::stdio::Stdin;
use crate::cli::tether::Tether;
use crate::cli::{connect, folders};
use crate::config::{Loaded, Sources};

const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";
const SIGHUP: u8 = 1;

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Args {
    /// The session, which is made if need be. Without one, a new session ends with the shell
    session: Option<String>,
    /// The kind of sandbox, for a session that this makes
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Limit the memory of a session that this makes
    #[arg(long, value_name = "MB", allow_negative_numbers = true)]
    memory: Option<String>,
    #[command(flatten)]
    folders: folders::Args,
}

pub(in crate::cli) async fn run(args: Args) -> Result<ExitCode> {
    if args.session.is_some() && !args.folders.is_empty() {
        bail!("--folder needs a session that ends with the shell, so name none");
    }
    let mut sources = Sources::with_flags([("profile", args.profile), ("memory", args.memory)]);
    let loaded = args.folders.load(&mut sources)?;
    let (mut client, id) = match args.session {
        Some(id) => (session::find_or_create(&sources, &loaded, &id).await?, id),
        None => create_tethered(&sources, &loaded).await?,
    };
    let terminal = (io::stdin().is_terminal() && io::stdout().is_terminal()).then(size);
    let env =
        std::env::var("TERM").ok().filter(|_| terminal.is_some()).map(|it| ("TERM".into(), it));
    let command = Command { terminal, env: env.into_iter().collect(), ..Command::shell(SHELL) };
    let command_id =
        client.ask(StartCommand { id: id.clone(), command, stdin: None }).await?.command_id;

    let raw_mode = terminal.map(|_| RawMode::enter()).transpose()?;
    let follow = FollowCommand {
        id: id.clone(),
        command_id: command_id.clone(),
        only_new: false,
        uncapped_output: true,
    };
    let send_input = async {
        let write = WriteStdin { id: id.clone(), command_id: command_id.clone(), close: true };
        // It fails once the shell has ended, which the output says too.
        let _ = connect::another(&loaded)
            .await?
            .call(write, Stdin::default(), |_| Ok(()), pending())
            .await;
        pending().await
    };
    let outcome = tokio::select! {
        outcome = client.call(follow, tokio::io::empty(), session::show, pending()) => outcome?,
        ended = pass_on_signals(&loaded, &id, &command_id) => return ended,
        failed = send_input => return failed,
    };
    drop(raw_mode);
    session::explain(&outcome);
    Ok(outcome.exit_code().into())
}

/// The session lasts as long as the connection.
async fn create_tethered(sources: &Sources, loaded: &Loaded) -> Result<(Client, String)> {
    let Tether { mut client, defaults, .. } = Tether::open(sources, loaded).await?;
    let options = SessionOptions { idle_timeout: Some(Duration::MAX), ..SessionOptions::default() };
    let mut create = Request::from(CreateSession { id: None, options });
    defaults.apply(&mut create);
    let created = client.call(create, tokio::io::empty(), session::show, pending()).await?;
    let Ok(SessionInfo { id, .. }) = created.try_into() else {
        bail!("the daemon made no session")
    };
    Ok((client, id))
}

/// Resizes the shell's terminal with ours. When this process is told to end, hangs up on the shell.
async fn pass_on_signals(loaded: &Loaded, id: &str, command_id: &str) -> Result<ExitCode> {
    let kinds = [
        SignalKind::window_change(),
        SignalKind::hangup(),
        SignalKind::terminate(),
        SignalKind::interrupt(),
    ];
    let [resized, hangup, terminate, interrupt] = kinds.map(signal);
    let (mut resized, mut hangup, mut terminate, mut interrupt) =
        (resized?, hangup?, terminate?, interrupt?);
    let mut client = connect::another(loaded).await?;
    loop {
        let (id, command_id) = (id.to_owned(), command_id.to_owned());
        let number = tokio::select! {
            _ = resized.recv() => {
                let _ = client.ask(ResizeTerminal { id, command_id, size: size() }).await;
                continue;
            }
            _ = hangup.recv() => SIGHUP,
            _ = interrupt.recv() => 2,
            _ = terminate.recv() => 15,
        };
        let _ = client.ask(SignalCommand { id, command_id, signal: SIGHUP }).await;
        return Ok((128 + number).into());
    }
}

fn size() -> TerminalSize {
    let known = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0);
    known.map(|size| TerminalSize { rows: size.ws_row, columns: size.ws_col }).unwrap_or_default()
}

/// Passes every key on as it is typed, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
