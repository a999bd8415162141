//! The routes. Each module has its handlers, their JSON, and their rows of the table.

mod batch;
mod commands;
mod execute;
mod files;
pub(super) mod frames;
mod fs;
mod runs;
mod sessions;
mod snapshots;
mod status;
mod tool_calls;
mod transcript;
mod upload;

use super::compat;
use super::requester::Requester;
use super::table::Route;

/// Every route, in the order of the manual.
pub(super) fn all() -> Vec<Route> {
    let groups = [
        runs::routes(),
        batch::routes(),
        execute::routes(),
        sessions::routes(),
        snapshots::routes(),
        commands::routes(),
        files::routes(),
        fs::routes(),
        tool_calls::routes(),
        upload::routes(),
        compat::routes(),
        frames::routes(),
        status::routes(),
    ];
    groups.into_iter().flatten().collect()
}
