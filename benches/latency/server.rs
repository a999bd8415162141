//! A daemon that starts on first use, so that what the filters leave out costs nothing.

use std::cell::OnceCell;
use std::net::SocketAddr;
use std::ops::Deref;

use emberd_bench::Setup;
use emberd_testkit::{Daemon, Mode};

pub(crate) struct Server<'a> {
    setup: &'a Setup,
    mode: Mode,
    settings: &'a [(&'a str, &'a str)],
    started: OnceCell<(Daemon, SocketAddr)>,
}

impl<'a> Server<'a> {
    pub(crate) fn new(setup: &'a Setup, mode: Mode, settings: &'a [(&'a str, &'a str)]) -> Self {
        Self { setup, mode, settings, started: OnceCell::new() }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.started().1
    }

    fn started(&self) -> &(Daemon, SocketAddr) {
        self.started
            .get_or_init(|| self.setup.serve(self.mode, self.settings).expect("a free port"))
    }
}

impl Deref for Server<'_> {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.started().0
    }
}
