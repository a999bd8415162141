//! The routes that existing tools call, and the OpenAPI document.

use std::env;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use emberd_testkit::{Exited, Reply, rig};
use serde_json::json;

use super::{EXECUTE, SESSIONS, open, plain_home};

/// Posts `parts` to `/run`, each as `curl -F` takes it, with `files` in the working directory.
fn upload(folder: &str, files: &[(&str, &str)], parts: &[&str]) -> Reply {
    for (name, text) in files {
        open().write(format!("{folder}/{name}"), text);
    }
    let here = format!("@{}/{folder}/", open().folder().display());
    let parts: Vec<String> = parts.iter().map(|part| part.replace('@', &here)).collect();
    open().http().with(parts.iter().flat_map(|part| ["--form", part])).send("POST", "/run", b"")
}

#[test]
fn with_nothing_configured_a_cell_streams_its_text_and_then_its_plot() {
    let daemon = rig!(EmbeddedRecycle).home().serve();
    let code = "import matplotlib.pyplot as plt\nprint('hi', end='')\nplt.plot([1, 2])\nplt.show()";
    let lines = daemon.http().post(EXECUTE, &json!({"session_id": "new", "code": code})).lines();
    let png = lines.iter().position(|line| line["format"] == "png").expect("a figure");
    assert!(lines[..png].contains(&json!({"text": "hi", "stream": "stdout"})), "{lines:?}");
    let image = BASE64_STANDARD.decode(lines[png]["image"].as_str().unwrap()).unwrap();
    assert!(image.starts_with(b"\x89PNG"));
}

#[test]
fn an_upload_is_formatted_linted_installed_and_run() {
    let main = "import os\r\nimport humanize\r\nprint(humanize.intcomma( 1234 ))\r\n";
    let files = [("main.py", main), ("requirements.txt", "\u{feff}# ours\r\nhumanize\r\n")];
    let result = upload("both", &files, &["files=@requirements.txt", "files=@main.py"]).json();
    assert_eq!((&result["stdout"], &result["returncode"]), (&json!("1,234\n"), &json!(0)));
    assert!(result["formatted"].as_str().unwrap().contains("intcomma(1234)"));
    assert_eq!(result["diagnostics"][0]["rule"], "F401");
}

#[test]
fn an_upload_is_known_by_its_field_too_and_a_wrong_one_is_refused() {
    let files = [("a.py", "raise SystemExit(3)"), ("broken.py", "def")];
    assert_eq!(upload("named", &files, &["main=@a.py"]).json()["returncode"], 3);
    upload("named", &[], &["main=@broken.py"]).refused(422);
    assert!(upload("named", &[], &["file=@a.py"]).refused(400).contains("\"a.py\" is neither"));
    assert!(upload("named", &[], &["main=@a.py", "main=@a.py"]).refused(400).contains("twice"));
    assert!(upload("named", &[], &["requirements="]).refused(400).contains("no main.py"));
    assert!(open().http().post("/run", &json!({})).refused(400).contains("multipart/form-data"));
}

#[test]
fn packages_are_installed_in_a_session() {
    let http = open().http();
    http.post(SESSIONS, &json!({"session_id": "packages"})).json();
    http.post(&format!("{SESSIONS}/packages/packages"), &json!({"packages": ["humanize"]})).json();
    let cell =
        json!({"session_id": "packages", "code": "import humanize; humanize.intcomma(1234)"});
    assert_eq!(http.post(EXECUTE, &cell).lines()[0]["result"]["value"], "'1,234'");
}

#[test]
fn schemathesis_finds_no_fault_and_no_mismatch() {
    // `/run` needs ruff, which the daemon below could not fetch. The two share a store.
    upload("warm", &[("main.py", "")], &["main=@main.py"]).json();
    let home = plain_home().set("EMBERD_API_KEY", "secret").set("EMBERD_MAX_TIMEOUT", "10");
    // Made-up names of packages must not reach a real index.
    let index = home.write("index/empty", "").with_file_name("");
    let daemon = home.set("EMBERD_PACKAGES_INDEX", index).set("EMBERD_MAX_SANDBOXES", "8").serve();

    let venv = env::var_os("TEST_VENV").expect("scripts/test sets TEST_VENV");
    let mut schemathesis = daemon.program(Path::new(&venv).join("bin/schemathesis"));
    schemathesis.args(["run", &format!("{}/openapi.json", daemon.url())]);
    schemathesis.args(["--header", "Authorization: Bearer secret", "--seed", "1", "--no-shrink"]);
    schemathesis.args(["--phases", "examples,fuzzing", "--max-examples", "15", "--no-color"]);
    schemathesis.args(["--suppress-health-check", "all", "--request-timeout", "60"]);
    // A schema cannot say which profiles exist, or which text is base64 or a session's name.
    schemathesis.args(["--checks", "all", "--exclude-checks", "positive_data_acceptance"]);
    Exited::from(schemathesis.output().unwrap()).ok();
}
