//! What the tools answer, and how they refuse.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use emberd_testkit::{Rig, eventually, on_each_runtime};
use serde_json::{Value, json};

use super::client::{Mcp, fields};

on_each_runtime!(
    wrong_calls_get_clear_errors_and_the_server_carries_on,
    a_failed_cell_keeps_its_output_and_says_what_to_do,
    a_sandbox_is_saved_restored_and_forked,
    sandboxes_are_made_listed_and_removed,
    long_text_is_cut_and_the_rest_is_where_the_note_says,
    files_come_back_exactly_a_page_at_a_time,
    large_figures_are_scaled_to_fit,
    rich_output_is_text_or_a_named_file_and_a_bar_its_last_frame,
    commands_run_and_files_are_edited,
    the_tools_name_the_users_folder_and_memory_limit,
);

const RUN: &str = "execute_python_code";

fn wrong_calls_get_clear_errors_and_the_server_carries_on(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    mcp.run("kept = 1");
    let small = mcp.call("create_sandbox", json!({"profile": "tight"}))["sandbox_id"].clone();
    let oversized = json!({"sandbox_id": small, "path": "f", "content": "x".repeat(5 << 20)});
    let refusals: [(&str, Value, &[&str]); _] = [
        (RUN, json!({}), &["`code` is missing"]),
        (RUN, json!({"code": 5}), &["`code`", "expected a string"]),
        (RUN, json!({"code": "", "timeout": "soon"}), &["`timeout`", "positive number"]),
        (RUN, json!({"code": "", "timeout": -1}), &["`timeout`", "positive number"]),
        (RUN, json!({"code": "", "timeout": 1e6}), &["timeout", "600 s"]),
        (RUN, json!({"source": ""}), &["`source`", "the arguments are code"]),
        (RUN, json!({"code": "", "sandbox_id": "a", "session_id": "b"}), &["differ"]),
        (RUN, json!({"code": "", "session_id": "nobody"}), &["nobody", "create_sandbox"]),
        ("list_files", json!({"sandbox_id": "nobody"}), &["nobody", "create_sandbox"]),
        ("remove_sandbox", json!({"sandbox_id": "nobody"}), &["nobody", "list_sandboxes"]),
        ("create_sandbox", json!({"profile": "fancy"}), &["fancy", "default"]),
        ("list_sandboxes", json!({"include_inactive": "yes"}), &["`include_inactive`"]),
        ("install_package", json!({}), &["`package` is missing"]),
        ("read_file", json!({"path": "absent"}), &["absent", "list_files"]),
        ("read_file", json!({"path": "/tmp"}), &["is a folder"]),
        ("write_file", json!({"path": "f", "content": "?", "encoding": "base64"}), &["`content`"]),
        ("write_file", oversized, &["5 MiB", "4 MiB"]),
    ];
    for (tool, arguments, parts) in refusals {
        mcp.refused(tool, arguments, parts);
    }
    assert_eq!(mcp.result("no_such_tool", json!({}))["code"], -32602);
    assert_eq!(
        mcp.request("resources/read", json!({"uri": "emberd://sandbox/a/b"}))["code"],
        -32002
    );
    mcp.write("{not json");
    assert_eq!(mcp.call(RUN, json!({"code": "kept", "sandbox_id": null}))["value"], "1");
}

fn rich_output_is_text_or_a_named_file_and_a_bar_its_last_frame(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let code = "import sys\nfor n in range(3001): print(f'\\r{n} of 3000', end='', file=sys.stderr)\n\
        display({'text/plain': 'chart', 'text/latex': '$x$', 'a/b+json': [input()]}, raw=True)";
    let cell = mcp.call(RUN, json!({"code": code, "stdin": "typed"}));
    assert_eq!(json!([cell["output"], cell["stderr"]]), json!(["chart", "3000 of 3000"]));
    assert_eq!(cell["outputs"][0], json!({"mime_type": "text/latex", "text": "$x$"}));
    let file = mcp.call("read_file", json!({"path": cell["outputs"][1]["path"]}));
    assert_eq!(file["content"], r#"["typed"]"#);
}

fn a_failed_cell_keeps_its_output_and_says_what_to_do(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let failures: [(&str, f64, &[&str], Value); _] = [
        ("1 / 0", 30.0, &["1 / 0", "ZeroDivisionError"], json!(["error", 1, "kept"])),
        ("raise SystemExit(3)", 30.0, &["3"], json!(["error", 3, "kept"])),
        ("while 1: pass", 1.0, &["limit of 1 s", "`timeout`"], json!(["timeout", 124, "kept"])),
        (
            "import os; os.abort()",
            30.0,
            &["signal 6", "as they were"],
            json!(["killed", 134, "rolled_back"]),
        ),
    ];
    for (code, timeout, parts, verdict) in failures {
        let arguments = json!({"code": format!("print('so far')\n{code}"), "timeout": timeout});
        let cell = mcp.refused(RUN, arguments, parts);
        assert_eq!(cell["output"], "so far");
        assert_eq!(json!([cell["status"], cell["exit_code"], cell["state"]]), verdict);
    }
    let cell = mcp.run("import sys; print('warning', file=sys.stderr)");
    assert_eq!((&cell["error"], &cell["stderr"]), (&Value::Null, &json!("warning\n")));

    assert_eq!(mcp.call("undo_last_cell", json!({}))["state"], "rolled_back");
    mcp.refused("undo_last_cell", json!({}), &["no cell to undo"]);
    assert_eq!(mcp.run("'sys' in dir()")["value"], "False");
    let id = &mcp.call("create_sandbox", json!({"checkpoint": false}))["sandbox_id"];
    let crash = json!({"code": "import os; os.abort()", "sandbox_id": id});
    assert_eq!(mcp.refused(RUN, crash, &["are gone"])["state"], "lost");
}

fn a_sandbox_is_saved_restored_and_forked(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    mcp.run("x = 1");
    mcp.call("save_snapshot", json!({"name": "one"}));
    mcp.run("x = 2");
    let live = mcp.call("fork_sandbox", json!({"count": 2}))["sandbox_ids"].clone();
    let stored = mcp.call("fork_sandbox", json!({"snapshot": "one"}))["sandbox_ids"].clone();
    for (id, value) in [(&live[0], "2"), (&live[1], "2"), (&stored[0], "1")] {
        assert_eq!(mcp.call(RUN, json!({"code": "x", "sandbox_id": id}))["value"], value);
    }
    assert_eq!(mcp.call("list_sandboxes", json!({}))["count"], 4);
    mcp.refused("restore_snapshot", json!({"name": "two"}), &["no snapshot", "has one"]);
    mcp.call("restore_snapshot", json!({"name": "one"}));
    assert_eq!(mcp.run("x")["value"], "1");

    assert!(mcp.hang_up().success());
    let is_live = |id: &Value| rig.shared().sessions(false).iter().any(|it| it.id == *id);
    eventually("the forks end with the connection", || !is_live(&live[0]));
}

fn sandboxes_are_made_listed_and_removed(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let brief = mcp.call("create_sandbox", json!({"timeout": 0.2}));
    brief["created_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    eventually("it expires", || mcp.call("list_sandboxes", json!({}))["count"] == 0);
    let ended = &mcp.call("list_sandboxes", json!({"include_inactive": true}))["sandboxes"][0];
    assert_eq!(ended["id"], brief["sandbox_id"]);
    assert_eq!(ended["ended"], "expired after 0.2 s idle");
    let late = json!({"code": "1", "sandbox_id": brief["sandbox_id"]});
    mcp.refused(RUN, late, &["expired", "create_sandbox"]);

    let sleeping = mcp.start_sleeping();
    mcp.refused("remove_sandbox", json!({}), &["running", "`force`"]);
    mcp.call("remove_sandbox", json!({"force": true}));
    assert_eq!(fields(&mcp.answer(sleeping))["state"], "lost");
    assert_eq!(mcp.run("1")["session_created"], true);
}

fn long_text_is_cut_and_the_rest_is_where_the_note_says(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let cell = mcp.run("whole = ' '.join(map(str, range(50_000))); print(whole); 'é' * 30_000");
    let (output, value) = (cell["output"].as_str().unwrap(), cell["value"].as_str().unwrap());
    assert!(output.starts_with("0 1 2") && output.ends_with("49998 49999"));
    assert!((19_000..21_000).contains(&(output.chars().count() + value.chars().count())));
    assert_eq!(cell["truncated"], true);

    let path =
        |text: &str| text.split_once("the file ").unwrap().1.split(',').next().unwrap().to_owned();
    let check = format!("open('{}').read() == whole + '\\n'", path(output));
    assert_eq!(mcp.run(&check)["value"], "True");
    assert_eq!(mcp.call("read_file", json!({"path": path(value)}))["size"], 60_002);

    let crowd = mcp.run("for n in range(3000): open(f'file-{n}', 'w').close()");
    assert!(crowd.to_string().len() < 20_000 && crowd["more_files"].is_string());
    assert_eq!(mcp.call("list_files", json!({}))["truncated"], true);
}

fn files_come_back_exactly_a_page_at_a_time(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let text = format!("\u{feff}{}", "€\r\n\u{1}".repeat(9001));
    mcp.call("write_file", json!({"path": "/sandbox/dossier é/a b.txt", "content": text}));
    let binary = (0..=250).collect::<Vec<u8>>().repeat(4000);
    let content = BASE64_STANDARD.encode(&binary);
    mcp.call("write_file", json!({"path": "binary", "content": content, "encoding": "base64"}));
    let listed = mcp.call("list_files", json!({"path": "dossier é/"}));
    assert_eq!(listed["files"], json!([{"path": "dossier é/a b.txt", "size": text.len()}]));

    let mut pages = |path: &str, length: Option<u32>| {
        let (mut pages, mut offset) = (Vec::new(), json!(0));
        while !offset.is_null() {
            let page =
                mcp.call("read_file", json!({"path": path, "offset": offset, "length": length}));
            pages.push(page["content"].as_str().unwrap().to_owned());
            offset = page["next_offset"].clone();
        }
        assert!(pages.len() > 1);
        pages
    };
    assert!(pages("dossier é/a b.txt", None).concat() == text);
    let decode = |page: String| BASE64_STANDARD.decode(page).unwrap();
    assert!(pages("binary", Some(u32::MAX)).into_iter().flat_map(decode).eq(binary));
}

fn large_figures_are_scaled_to_fit(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let code = r#"
import random, struct, zlib
def chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
class Noise:
    def _repr_png_(self):
        rows = b"".join(b"\0" + random.getrandbits(8000).to_bytes(1000, "big") for _ in range(500))
        header = chunk(b"IHDR" + struct.pack(">2I5B", 1000, 500, 8, 0, 0, 0, 0))
        return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")
display(Noise(), Noise())
"#;
    let result = mcp.result(RUN, json!({"code": code}));
    for index in [1, 2] {
        let data = BASE64_STANDARD.decode(result["content"][index]["data"].as_str().unwrap());
        let reader = image::ImageReader::new(Cursor::new(data.unwrap())).with_guessed_format();
        let (width, height) = reader.unwrap().into_dimensions().unwrap();
        assert!(width > 300 && width.abs_diff(2 * height) <= 2, "{width} x {height}");
    }
    let original = mcp.result("read_file", json!({"path": fields(&result)["images"][0]["path"]}));
    assert_eq!(fields(&original)["image"], json!({"width": 1000, "height": 500}));
    assert_eq!(original["content"][1]["mimeType"], "image/png");
}

fn commands_run_and_files_are_edited(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let made = mcp.call(
        "run_command",
        json!({"command": "printf 'echo a a b\\r\\nexit' > s; chmod +x s; cp s /tmp; pwd"}),
    );
    assert_eq!((&made["output"], &made["files"][0]["path"]), (&json!("/sandbox"), &json!("s")));
    let edit = |old, all| json!({"path": "/tmp/s", "old_string": old, "new_string": "c", "replace_all": all});
    mcp.refused("edit_file", edit("a", false), &["2 times", "replace_all"]);
    mcp.refused("edit_file", edit("z", true), &["not in the file"]);
    assert_eq!(mcp.call("edit_file", edit("a", true))["replacements"], 2);
    mcp.call("edit_file", edit("b\nexit", false));
    assert_eq!(
        mcp.call("run_command", json!({"command": "./s", "cwd": "/tmp"}))["output"],
        "c c c"
    );
    assert_eq!(
        mcp.call("list_files", json!({"path": "/tmp"}))["files"],
        json!([{"path": "/tmp/s", "size": 10}])
    );
    assert_eq!(
        mcp.refused("run_command", json!({"command": "echo why >&2; exit 3"}), &["3"])["stderr"],
        "why\n"
    );
    mcp.refused("run_command", json!({"command": "sleep 9", "timeout": 0.1}), &["time limit"]);

    let small = mcp.call("create_sandbox", json!({"memory_mb": 64}));
    assert!(small["environment"].as_str().unwrap().contains("64 MiB of memory"), "{small}");
    let hog = json!({"code": "b'x' * (100 << 20)", "sandbox_id": small["sandbox_id"]});
    mcp.refused(RUN, hog, &["64 MiB"]);
}

fn the_tools_name_the_users_folder_and_memory_limit(rig: &Rig) {
    let home = rig.home();
    let file = home.write("notes/a.txt", "old");
    let options = ["--profile", "default", "--memory", "200", "--folder", "notes:rw"];
    let mut mcp = Mcp::spawn_with(&home, "2025-11-25", &options);
    mcp.greet();
    mcp.call(
        "edit_file",
        json!({"path": "/host/notes/a.txt", "old_string": "old", "new_string": "new"}),
    );
    assert_eq!(std::fs::read(file).unwrap(), b"new");
    let tools = mcp.request("tools/list", json!({}))["tools"].to_string();
    assert!(
        tools.contains("/host/notes (writable)") && tools.contains("200 MiB of memory"),
        "{tools}"
    );

    drop(mcp);
    let is_socket =
        |entry: std::fs::DirEntry| entry.path().extension().is_some_and(|it| it == "sock");
    eventually("its daemon exits", || {
        !home.socket().with_file_name("").read_dir().unwrap().flatten().any(is_socket)
    });
}
