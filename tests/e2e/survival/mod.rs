//! Signals, neighbours, upgrades and faults.

mod faults;
mod load;
mod reload;
mod stopping;
