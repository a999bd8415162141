//! The tools, as a model reads them.

use std::sync::Arc;
use std::time::Duration;

use emberd_proto::api::ProfileInfo;
use rmcp::model::{Tool, ToolAnnotations};
use schemars::JsonSchema;

use super::tools::{cell, command, files, functions, sandboxes, snapshots};
use super::upstream::Upstreams;
use super::{arguments, text};
use crate::front::json;

pub(super) struct Catalog {
    /// Absent while the daemon is starting.
    pub(super) profile: Option<ProfileInfo>,
    pub(super) has_own_sandbox: bool,
}

/// What a tool can do to a sandbox.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    Adds,
    Replaces,
    Anything,
}

impl Catalog {
    pub(super) fn tools(&self) -> Vec<Tool> {
        vec![
            self.execute_python_code(),
            self.undo_last_cell(),
            self.install_package(),
            self.write_file(),
            self.read_file(),
            self.list_files(),
            self.edit_file(),
            self.run_command(),
            self.create_sandbox(),
            self.list_sandboxes(),
            self.remove_sandbox(),
            self.save_snapshot(),
            self.restore_snapshot(),
            self.fork_sandbox(),
        ]
    }

    fn execute_python_code(&self) -> Tool {
        let environment = self.profile.as_ref().map_or_else(
            || {
                "The server is still starting; create_sandbox reports the Python version, \
                packages, limits and network access."
                    .to_owned()
            },
            text::environment,
        );
        let without_id = if self.has_own_sandbox {
            "Without `sandbox_id` it uses this connection's own sandbox, which is kept while the \
             connection lasts."
        } else {
            "Without `sandbox_id` it uses a throwaway sandbox, and nothing persists: call \
             create_sandbox first to keep anything."
        };
        let description = format!(
            "Runs Python as a notebook cell in an isolated sandbox. A sandbox keeps its variables, \
             imports, files and packages between calls. {without_id}\n\n{environment} \
             install_package adds packages from PyPI.\n\nReturns `output` (stdout), `stderr`, \
             `value` (the last expression), `error`, the `files` that changed, and `state`: \
             whether the variables were kept, rolled_back to before a crash, or lost. \
             matplotlib figures and PIL images come back \
             as images by themselves. Other rich output, such as plotly's, is saved as files that \
             `outputs` names. Top-level `await`, `!` lines and IPython's magics work. Text past {} \
             characters is cut in the middle, so print summaries, not whole tables.",
            text::LIMIT
        );
        let timeout = self.profile.as_ref().map(|profile| profile.timeout);
        let tool = tool::<cell::ExecuteArguments>("execute_python_code", "Run Python", description);
        let is_offline = self.profile.as_ref().is_some_and(|profile| profile.network.is_empty());
        annotate(with_timeout(tool, timeout), Effect::Anything, !is_offline)
    }

    fn run_command(&self) -> Tool {
        let description = format!(
            "Runs a shell command in a sandbox, among the same files as execute_python_code and \
             under the same limits. Returns `output` (stdout), `stderr`, `exit_code` and the `files` \
             that changed. Each call is a new shell with no stdin, so `cd` and variables do not \
             last. To leave a server running, use `server > /tmp/log 2>&1 &`.{}",
            self.user_folders()
        );
        let timeout = self.profile.as_ref().map(|profile| profile.timeout);
        let tool = tool::<command::RunArguments>("run_command", "Run a command", description);
        let is_offline = self.profile.as_ref().is_some_and(|profile| profile.network.is_empty());
        annotate(with_timeout(self.in_sandbox(tool), timeout), Effect::Anything, !is_offline)
    }

    fn edit_file(&self) -> Tool {
        let description = "Replaces exact text in a file of a sandbox. It changes nothing unless \
            `old_string` is there exactly once, or `replace_all` is true.";
        let tool = tool::<command::EditArguments>("edit_file", "Edit a file", description);
        annotate(self.in_sandbox(tool), Effect::Anything, false)
    }

    /// A sentence on the user's folders, if the sandbox sees any.
    fn user_folders(&self) -> String {
        let folders =
            self.profile.as_ref().map(|it| it.folders.join(", ")).filter(|it| !it.is_empty());
        folders
            .map(|folders| format!(" The user's own files are in {folders}."))
            .unwrap_or_default()
    }

    fn undo_last_cell(&self) -> Tool {
        let description = "Puts a sandbox's variables and imports back to what they were before \
            the last execute_python_code, however that ended. It goes back one call and no \
            further. Files are not put back: `files` lists those that the call changed.";
        let tool = tool::<cell::UndoArguments>("undo_last_cell", "Undo the last cell", description);
        annotate(self.in_sandbox(tool), Effect::Anything, false)
    }

    fn install_package(&self) -> Tool {
        let description = "Installs a package from PyPI into a sandbox, keeping its variables. \
            It works though the sandbox has no network. Read `output.message`: it says if a \
            version that is already imported stays in use.";
        let tool = tool::<sandboxes::InstallArguments>(
            "install_package",
            "Install a package",
            description,
        );
        annotate(self.in_sandbox(tool), Effect::Adds, true)
    }

    fn write_file(&self) -> Tool {
        let description = "Puts a file in a sandbox, for code to open by the same path. Makes its \
            folders, and replaces any file of that name.";
        let tool = tool::<files::WriteArguments>("write_file", "Write a file", description);
        annotate(self.in_sandbox(tool), Effect::Replaces, false)
    }

    fn read_file(&self) -> Tool {
        let description = "Reads a file from a sandbox: text as text, a PNG or JPEG as an image, \
            anything else as base64. A long file comes a page at a time: pass `next_offset` as \
            `offset` for the next. The user's client can fetch the whole file as the resource `uri`.";
        let tool = tool::<files::ReadArguments>("read_file", "Read a file", description);
        annotate(self.in_sandbox(tool), Effect::Reads, false)
    }

    fn list_files(&self) -> Tool {
        let description = format!(
            "Lists the files in a sandbox and its folders, with their sizes in bytes.{}",
            self.user_folders()
        );
        let tool = tool::<files::ListArguments>("list_files", "List files", description);
        annotate(self.in_sandbox(tool), Effect::Reads, false)
    }

    fn create_sandbox(&self) -> Tool {
        let need = if self.has_own_sandbox {
            "Needed only for a second, separate one: calls without an id share this connection's \
             own. It ends with the connection, or sooner"
        } else {
            "Pass that to the other tools to keep variables, files and packages. It ends"
        };
        let description = format!(
            "Makes an empty sandbox, and returns its `sandbox_id`. {need} after `timeout` seconds \
             without a call."
        );
        let timeout = self.profile.as_ref().map(|profile| profile.idle_timeout);
        let tool =
            tool::<sandboxes::CreateArguments>("create_sandbox", "Create a sandbox", description);
        annotate(with_timeout(tool, timeout), Effect::Adds, false)
    }

    fn list_sandboxes(&self) -> Tool {
        let whose = if self.has_own_sandbox { "this connection's" } else { "your" };
        let description = format!("Lists {whose} sandboxes, oldest first.");
        let tool =
            tool::<sandboxes::ListArguments>("list_sandboxes", "List sandboxes", description);
        annotate(tool, Effect::Reads, false)
    }

    fn remove_sandbox(&self) -> Tool {
        let description = "Ends a sandbox. Its variables, files and packages are lost.";
        let tool =
            tool::<sandboxes::RemoveArguments>("remove_sandbox", "Remove a sandbox", description);
        annotate(self.in_sandbox(tool), Effect::Replaces, false)
    }

    fn save_snapshot(&self) -> Tool {
        let description = "Saves a sandbox's variables and files under a name, for restore_snapshot \
            and fork_sandbox. It replaces a snapshot of that name.";
        let tool =
            tool::<snapshots::SnapshotArguments>("save_snapshot", "Save a snapshot", description);
        annotate(self.in_sandbox(tool), Effect::Replaces, false)
    }

    fn restore_snapshot(&self) -> Tool {
        let description = "Puts a sandbox's variables and files back to a snapshot, any number of \
            times. Whatever is newer is lost, and running commands end.";
        let tool = tool::<snapshots::SnapshotArguments>(
            "restore_snapshot",
            "Restore a snapshot",
            description,
        );
        annotate(self.in_sandbox(tool), Effect::Replaces, false)
    }

    fn fork_sandbox(&self) -> Tool {
        let description = "Makes separate sandboxes that begin with this one's variables, packages \
            and files, to try several ways from one state. Returns their `sandbox_ids`. Running \
            commands are not copied.";
        let tool = tool::<snapshots::ForkArguments>("fork_sandbox", "Fork a sandbox", description);
        annotate(self.in_sandbox(tool), Effect::Adds, false)
    }

    /// Says what `sandbox_id` means to a tool that is of no use on a throwaway sandbox.
    fn in_sandbox(&self, mut tool: Tool) -> Tool {
        let without_id = if self.has_own_sandbox {
            "Without `sandbox_id` it uses this connection's own sandbox."
        } else {
            if let Some(required) = Arc::make_mut(&mut tool.input_schema)["required"].as_array_mut()
            {
                required.push("sandbox_id".into());
            }
            "It needs a `sandbox_id`, since a throwaway sandbox keeps nothing."
        };
        tool.description = tool.description.map(|text| format!("{text} {without_id}").into());
        tool
    }
}

/// Adds what `--tools` brings.
pub(super) fn add_functions(tools: &mut Vec<Tool>, upstreams: &Upstreams) {
    if let Some(execute) = tools.iter_mut().find(|it| it.name == "execute_python_code") {
        // Early, since some clients cut a long description.
        let description = execute.description.as_deref().unwrap_or_default();
        let summary = format!("\n\n{}\n\n", upstreams.summary());
        execute.description = Some(description.replacen("\n\n", &summary, 1).into());
        *execute = annotate(execute.clone(), Effect::Anything, true);
    }
    let description = "Finds the functions by which execute_python_code calls other MCP servers. \
        Without `query` it lists all of their names. With one it gives the best matches' \
        signatures, descriptions and schemas. Pass `next_offset` as `offset` for more.";
    let search =
        tool::<functions::SearchArguments>("search_functions", "Search functions", description);
    tools.push(annotate(search, Effect::Reads, false));
}

fn tool<Arguments: JsonSchema>(
    name: &'static str,
    title: &str,
    description: impl Into<String>,
) -> Tool {
    Tool::new(name, description.into(), arguments::schema::<Arguments>()).with_title(title)
}

/// States the default of `timeout`, which the profile decides.
fn with_timeout(mut tool: Tool, default: Option<Duration>) -> Tool {
    if let Some(time) = default {
        let mut seconds = time.as_secs_f64().into();
        json::whole_numbers(&mut seconds);
        Arc::make_mut(&mut tool.input_schema)["properties"]["timeout"]["default"] = seconds;
    }
    tool
}

fn annotate(tool: Tool, effect: Effect, reaches_outside: bool) -> Tool {
    let annotations = ToolAnnotations::with_title(tool.title.clone().unwrap_or_default())
        .read_only(effect == Effect::Reads)
        .destructive(matches!(effect, Effect::Replaces | Effect::Anything))
        .idempotent(matches!(effect, Effect::Reads | Effect::Replaces))
        .open_world(reaches_outside);
    tool.annotate(annotations)
}
