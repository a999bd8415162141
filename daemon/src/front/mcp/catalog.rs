//! The tools, as a model reads them.

use std::time::Duration;

use emberd_proto::session::ProfileInfo;
use emberd_proto::units::Size;
use rmcp::model::{Tool, ToolAnnotations, object};
use serde_json::{Value, json};

use super::text;
use super::tools::{INSTALL_TIMEOUT, MAX_BASE64_PAGE};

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

/// What a sandbox of this profile has, and what it may do.
pub(super) fn environment(profile: &ProfileInfo) -> String {
    let ProfileInfo { python_version, packages, network, folders, .. } = profile;
    let list = |items: &[String], some: &str, none: &str| {
        if items.is_empty() { none.to_owned() } else { format!("{some} {}", items.join(", ")) }
    };
    format!(
        "Python {python_version} with the standard library{}. Limits: {} of memory, {} of files in \
         /sandbox (the working directory), and {} s a call unless `timeout` asks for more (at most \
         {} s). {}. {}.",
        list(packages, " and", " only"),
        Size(profile.memory_bytes),
        Size(profile.disk_bytes),
        profile.timeout.as_secs_f64(),
        profile.max_timeout.as_secs_f64(),
        list(network, "Code can reach only these hosts:", "Code has no network access"),
        list(folders, "Of the user's files it sees only", "It sees none of the user's files"),
    )
}

fn property(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

fn flag(description: &str) -> Value {
    json!({"type": "boolean", "description": description, "default": false})
}

fn seconds(description: &str, default: Option<Duration>) -> Value {
    let mut schema = property("number", description);
    if let Some(time) = default {
        let is_whole = time.subsec_nanos() == 0;
        schema["default"] =
            if is_whole { time.as_secs().into() } else { time.as_secs_f64().into() };
    }
    schema
}

fn path() -> Value {
    property("string", "The file's path, relative to /sandbox, such as data/sales.csv")
}

fn encoding(description: &str) -> Value {
    json!({"type": "string", "enum": ["text", "base64"], "description": description})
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
            self.create_sandbox(),
            self.list_sandboxes(),
            self.remove_sandbox(),
        ]
    }

    fn execute_python_code(&self) -> Tool {
        let environment = self.profile.as_ref().map_or_else(
            || {
                "The server is still starting; create_sandbox reports the Python version, \
                packages, limits and network access."
                    .to_owned()
            },
            environment,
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
             as images by themselves. Top-level `await` works; `input()` does not. Text past {} \
             characters is cut in the middle, so print summaries, not whole tables.",
            text::LIMIT
        );
        let timeout = self.profile.as_ref().map(|profile| profile.timeout);
        let properties = json!({
            "code": property("string", "Python source, of any number of lines"),
            "sandbox_id": property("string", "A sandbox from create_sandbox"),
            "session_id": property("string", "Another name for sandbox_id"),
            "timeout": seconds("Seconds before the code is interrupted", timeout),
        });
        let tool = tool("execute_python_code", "Run Python", description, properties, &["code"]);
        let is_offline = self.profile.as_ref().is_some_and(|profile| profile.network.is_empty());
        annotate(tool, Effect::Anything, !is_offline)
    }

    fn undo_last_cell(&self) -> Tool {
        let description = "Puts a sandbox's variables and imports back to what they were before \
            the last execute_python_code, however that ended. It goes back one call and no \
            further. Files are not put back: `files` lists those that the call changed.";
        let tool = tool("undo_last_cell", "Undo the last cell", description, json!({}), &[]);
        annotate(self.in_sandbox(tool), Effect::Anything, false)
    }

    fn install_package(&self) -> Tool {
        let description = "Installs a package from PyPI into a sandbox, keeping its variables. \
            It works though the sandbox has no network. Read `output.message`: it says if a \
            version that is already imported stays in use.";
        let properties = json!({
            "package": property("string", "A name or requirement, such as seaborn or numpy==1.26.4"),
            "timeout": seconds("Seconds to wait for the installation", Some(INSTALL_TIMEOUT)),
        });
        let tool =
            tool("install_package", "Install a package", description, properties, &["package"]);
        annotate(self.in_sandbox(tool), Effect::Adds, true)
    }

    fn write_file(&self) -> Tool {
        let description = "Puts a file in a sandbox, for code to open by the same path. Makes its \
            folders, and replaces any file of that name.";
        let properties = json!({
            "path": path(),
            "content": property("string", "The whole file"),
            "encoding": encoding("text (the default) is saved as UTF-8; base64 is for binary files"),
        });
        let tool =
            tool("write_file", "Write a file", description, properties, &["path", "content"]);
        annotate(self.in_sandbox(tool), Effect::Replaces, false)
    }

    fn read_file(&self) -> Tool {
        let description = "Reads a file from a sandbox: text as text, a PNG or JPEG as an image, \
            anything else as base64. A long file comes a page at a time: pass `next_offset` as \
            `offset` for the next. The user's client can fetch the whole file as the resource `uri`.";
        let length = format!("Bytes to read: a page by default, at most {MAX_BASE64_PAGE}");
        let properties = json!({
            "path": path(),
            "offset": property("integer", "The byte to start at; 0 by default"),
            "length": property("integer", &length),
            "encoding": encoding("Chosen from the contents by default; base64 gives exact bytes"),
        });
        let tool = tool("read_file", "Read a file", description, properties, &["path"]);
        annotate(self.in_sandbox(tool), Effect::Reads, false)
    }

    fn list_files(&self) -> Tool {
        let description =
            "Lists the files in a sandbox and its folders, with their sizes in bytes.";
        let properties =
            json!({"path": property("string", "A folder, relative to /sandbox; all by default")});
        let tool = tool("list_files", "List files", description, properties, &[]);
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
        let properties = json!({
            "timeout": seconds("Idle seconds before the sandbox is removed", timeout),
            "profile": property("string", "The kind of sandbox: data (pandas, matplotlib and more), \
                default (the standard library), or one that the operator defined"),
            "checkpoint": {"type": "boolean", "default": true,
                "description": "Whether a crash is rolled back, and undo_last_cell works"},
        });
        let tool = tool("create_sandbox", "Create a sandbox", description, properties, &[]);
        annotate(tool, Effect::Adds, false)
    }

    fn list_sandboxes(&self) -> Tool {
        let whose = if self.has_own_sandbox { "this connection's" } else { "your" };
        let description = format!("Lists {whose} sandboxes, oldest first.");
        let properties = json!({"include_inactive": flag("Add those that ended lately, and why")});
        let tool = tool("list_sandboxes", "List sandboxes", description, properties, &[]);
        annotate(tool, Effect::Reads, false)
    }

    fn remove_sandbox(&self) -> Tool {
        let description = "Ends a sandbox. Its variables, files and packages are lost.";
        let properties = json!({"force": flag("Needed only while code is running in it")});
        let tool = tool("remove_sandbox", "Remove a sandbox", description, properties, &[]);
        annotate(self.in_sandbox(tool), Effect::Replaces, false)
    }

    /// Adds `sandbox_id` to a tool that is of no use on a throwaway sandbox.
    fn in_sandbox(&self, mut tool: Tool) -> Tool {
        let mut schema = tool.schema_as_json_value();
        schema["properties"]["sandbox_id"] = property("string", "A sandbox from create_sandbox");
        let without_id = if self.has_own_sandbox {
            "Without `sandbox_id` it uses this connection's own sandbox."
        } else {
            if let Some(required) = schema["required"].as_array_mut() {
                required.push("sandbox_id".into());
            }
            "It needs a `sandbox_id`, since a throwaway sandbox keeps nothing."
        };
        tool.description = tool.description.map(|text| format!("{text} {without_id}").into());
        tool.input_schema = object(schema).into();
        tool
    }
}

fn tool(
    name: &'static str,
    title: &str,
    description: impl Into<String>,
    properties: Value,
    required: &[&str],
) -> Tool {
    let mut schema = json!({"type": "object", "required": required});
    schema["properties"] = properties;
    Tool::new(name, description.into(), object(schema)).with_title(title)
}

fn annotate(tool: Tool, effect: Effect, reaches_outside: bool) -> Tool {
    let annotations = ToolAnnotations::with_title(tool.title.clone().unwrap_or_default())
        .read_only(effect == Effect::Reads)
        .destructive(matches!(effect, Effect::Replaces | Effect::Anything))
        .idempotent(matches!(effect, Effect::Reads | Effect::Replaces))
        .open_world(reaches_outside);
    tool.annotate(annotations)
}
