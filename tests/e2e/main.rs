//! End-to-end tests of the real binary.

#![allow(clippy::unwrap_used, reason = "clippy does not see that the macros make these tests")]

mod batch;
mod cases;
mod certificates;
mod checks;
mod cli;
mod commands;
mod compatibility;
mod doctor;
mod engines;
mod environments;
mod fidelity;
mod forks;
mod graders;
mod grants;
mod guards;
mod http;
mod image;
mod install;
mod layers;
mod limits;
mod mcp;
mod memory;
mod oci_runtime;
mod pool;
mod probe;
mod protocol;
mod pythons;
mod remote_engine;
mod repl;
mod replicas;
mod sessions;
mod sharing;
mod stress;
mod surroundings;
mod survival;
mod systemd;
mod table;
mod tls;
mod tools;
mod watching;
