//! The commands, with `--url`.

use emberd_testkit::{Exited, Home, rig};
use serde_json::json;

use super::keyed;

fn client(key: &str) -> Home {
    rig!(EmbeddedRecycle).home().set("EMBERD_API_KEY", key)
}

#[test]
fn the_commands_work_as_the_keys_holder_and_start_no_daemon() {
    let (home, url) = (client("secret-red"), keyed().url());
    let echo = "import shutil, sys; shutil.copyfileobj(sys.stdin, sys.stdout); sys.exit(3)";
    let text = "é\n".repeat(500_000);
    let ran = Exited::of(home.command().args(["run", "--url", &url, "-c", echo]), text.as_bytes());
    assert!(ran.code() == 3 && ran.stdout == text, "{ran}");
    assert!(
        ran.stderr.contains("has its own settings for: state_dir, max_sandboxes"),
        "{}",
        ran.stderr
    );

    home.write("runs.jsonl", "{\"code\": \"print(1)\"}\n".repeat(5));
    assert_eq!(home.cli(["--url", &url, "batch", "runs.jsonl"]).ok().lines().count(), 5);
    assert!(!home.socket().exists());

    let blue = client("secret-blue").set("EMBERD_URL", &url);
    let refused = blue.cli(["run", "--profile", "default", "-c", "pass"]);
    assert!(refused.failed(125).contains("this key may not use the profile"), "{refused}");
}

#[test]
fn a_remote_caller_neither_stops_the_daemon_nor_sees_its_settings() {
    let home = client("secret-blue").set("EMBERD_URL", keyed().url());
    assert!(home.cli(["stop"]).failed(125).contains("only the daemon's own user may stop it"));
    let status = home.cli(["status", "--json"]).json();
    assert_eq!((&status["runtime"], &status["settings"]), (&json!("embedded"), &json!({})));
    assert!(status["pools"].as_array().unwrap().iter().all(|pool| pool["profile"] == "small"));
}

#[test]
fn a_wrong_key_or_url_is_explained() {
    let url = keyed().url();
    let wrong_key = client("nil").cli(["status", "--url", &url]);
    assert!(wrong_key.failed(125).contains("hint: set EMBERD_API_KEY"), "{wrong_key}");
    let tls = client("secret-red").cli(["status", "--url", &url.replace("http", "https")]);
    assert!(tls.failed(125).contains("does not speak TLS on that port"), "{tls}");
    let wrong_path = client("secret-red").cli(["status", "--url", &format!("{url}/nil")]);
    assert!(wrong_path.failed(125).contains("there is no route /nil/"), "{wrong_path}");
}
