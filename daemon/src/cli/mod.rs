//! The commands. All but `serve` are clients of the daemon.

mod apparmor;
mod autostart;
mod batch;
mod compare;
mod completions;
mod config;
mod connect;
mod doctor;
mod env;
mod folders;
mod image;
mod manual;
mod mcp;
mod reexec;
mod reload;
mod remote;
mod remote_api;
mod repl;
mod report;
mod restart;
mod run;
mod serve;
mod sessions;
mod start;
mod status;
mod stdio;
mod stop;
mod systemd;
mod tether;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Runs untrusted Python in fresh sandboxes, sooner than Python starts.
#[derive(Debug, Parser)]
#[command(name = "emberd", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Use the daemon at this URL, with the key in `EMBERD_API_KEY`
    #[arg(long, global = true)]
    url: Option<String>,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a script in a fresh sandbox
    Run(run::Args),
    /// Start an interactive session
    Repl(repl::Args),
    /// Open a shell in a session
    Shell(workspace::shell::Args),
    /// Run a command in a session
    Exec(workspace::exec::Args),
    /// Copy a file or a folder into or out of a session
    Cp(workspace::copy::Args),
    /// Make a session's port reachable on this machine
    Forward(workspace::forward::Args),
    /// Serve the Model Context Protocol over stdio
    Mcp(mcp::Args),
    /// Run a JSONL file of requests, each in a fresh sandbox
    Batch(batch::Args),
    /// Run the daemon in the foreground
    Serve(serve::Args),
    /// Start a daemon in the background, unless one is running
    Start(start::Args),
    /// Show what the daemon is doing
    Status(status::Args),
    /// List the live sessions
    Sessions(sessions::Args),
    /// Restart the daemon, and keep its sessions
    Restart,
    /// Stop the daemon, and end its sessions
    Stop,
    /// Keep sessions from one daemon to the next. The daemon starts this itself
    #[command(hide = true)]
    Keep,
    /// Check the host and the guards, and name the fix for each finding
    Doctor(doctor::Args),
    /// Show the effective settings, and where each comes from
    Config(config::Args),
    /// Manage the cached environments of packages
    #[command(subcommand)]
    Env(env::Action),
    /// Manage the image that Docker and Podman sandboxes run in
    #[command(subcommand)]
    Image(image::Action),
    /// Manage the AppArmor profiles that let emberd make namespaces
    #[command(subcommand)]
    Apparmor(apparmor::Action),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Write a man page for each command
    Manual(manual::Args),
}

/// Does what the command line asks.
pub fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(Cli { command, url }) => {
            url.as_deref().inspect(|url| use_url(url));
            dispatch(command).unwrap_or_else(|error| report::error(&error))
        }
        Err(error) => report::usage(&error),
    }
}

/// Every command reads its own settings, and each finds the flag there.
#[expect(unsafe_code, reason = "the environment is shared between threads")]
fn use_url(url: &str) {
    // SAFETY: no other thread has been started yet.
    unsafe { std::env::set_var("EMBERD_URL", url) };
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Run(args) => return block_on(run::run(args)),
        Command::Batch(args) => return block_on(batch::run(args)),
        Command::Status(args) => return block_on(status::run(args)),
        Command::Doctor(args) => return block_on(doctor::run(args)),
        Command::Repl(args) => return block_on(repl::run(args)),
        Command::Shell(args) => return block_on(workspace::shell::run(args)),
        Command::Exec(args) => return block_on(workspace::exec::run(args)),
        Command::Cp(args) => block_on(workspace::copy::run(args)),
        Command::Forward(args) => block_on(workspace::forward::run(args)),
        Command::Mcp(args) => block_on(mcp::run(args)),
        Command::Sessions(args) => block_on(sessions::run(args)),
        Command::Serve(args) => serve::run(args),
        Command::Start(args) => block_on(start::run(args)),
        Command::Restart => block_on(restart::run()),
        Command::Stop => block_on(stop::run()),
        Command::Keep => block_on(crate::runtime::keeper::run()),
        Command::Config(args) => config::run(args),
        Command::Env(action) => env::run(action),
        Command::Image(action) => block_on(image::run(action)),
        Command::Apparmor(action) => apparmor::run(action),
        Command::Completions(args) => completions::run(args),
        Command::Manual(args) => manual::run(&args),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Runs a client on this thread alone: starting others would take longer than a run does.
fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}
