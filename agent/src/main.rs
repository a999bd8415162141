//! The agent: PID 1 of every emberd container.
//!
//! It has two layers, and the lower never imports the upper:
//!
//! - [`exec`] serves the daemon: runs, cells, commands, files, output and metering.
//! - [`confine`] builds the container and its sandboxes. An audit of the isolation starts there.

mod confine;
mod exec;

use anyhow::Context;

use crate::exec::connection::Connection;
use crate::exec::container::Container;
use crate::exec::{executor, python_command, server};

fn main() -> anyhow::Result<()> {
    if executor::is_called() {
        return executor::main();
    } else if python_command::is_called() {
        return python_command::exec();
    }
    confine::sys::reset_inherited_state();
    let mut daemon = Connection::open().context("cannot reach the daemon")?;
    let setup = daemon.read_setup()?;
    // Everything that forks comes first, while this process has never held a user's bytes.
    let started = Container::start(setup, &daemon);
    daemon.reply(&started.as_ref().map(|it| it.greeting.clone()).map_err(Clone::clone))?;
    confine::sys::keep_freed_buffers();
    server::serve(started?, daemon)
}
