//! Signals, neighbours, upgrades and faults.

mod faults;
mod load;
mod reload;
mod restart;
mod restart_changes;
mod restart_load;
mod stopping;
