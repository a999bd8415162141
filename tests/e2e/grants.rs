//! What an operator grants in a profile, and nothing beyond it.

mod folders;
mod network;
mod secrets;
