//! The agent: PID 1 of every emberd container.
//!
//! It has two layers, and the lower never imports the upper:
//!
//! - [`exec`] serves the daemon: runs, cells, commands, files, output and metering.
//! - [`confine`] builds the container and its sandboxes. An audit of the isolation starts there.

mod confine;
mod exec;

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Context;
use emberd_proto::codec;
use emberd_proto::link::{Setup, SetupReply};

use crate::exec::container::Container;
use crate::exec::{executor, python_command, server};

fn main() -> anyhow::Result<()> {
    if executor::is_called() {
        return executor::main();
    } else if python_command::is_called() {
        return python_command::exec();
    }
    confine::sys::reset_inherited_state();
    let (mut link, lifeline) = connect().context("cannot reach the daemon")?;
    let setup: Setup = codec::read_blocking(&mut link)?;
    // Everything that forks comes first, while this process has never held a user's bytes.
    let started = Container::start(setup, &link, &lifeline);
    let reply: SetupReply = started.as_ref().map(|it| it.greeting.clone()).map_err(Clone::clone);
    link.write_all(&codec::encode(&reply)?)?;
    server::serve(started?, link, lifeline)
}

/// The link and the lifeline. An engine's container is given the path of a socket, and an embedded
/// one the two connections as stdin and stdout.
fn connect() -> std::io::Result<(UnixStream, UnixStream)> {
    if let Some(path) = std::env::args_os().nth(1) {
        return Ok((UnixStream::connect(&path)?, UnixStream::connect(&path)?));
    }
    let link = std::io::stdin().as_fd().try_clone_to_owned()?;
    let lifeline = std::io::stdout().as_fd().try_clone_to_owned()?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok((link.into(), lifeline.into()))
}
