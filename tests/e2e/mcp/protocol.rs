//! Revisions, notifications, and what happens when either side goes away.

use std::fs::File;

use emberd_testkit::{Rig, eventually, in_modes, on_each_runtime};
use serde_json::{Value, json};

use super::client::{MODERN, Mcp, fields};

on_each_runtime!(
    every_revision_is_served,
    calls_sent_together_run_in_order,
    a_cancelled_call_is_interrupted,
    sandboxes_go_with_their_client_and_are_listed_to_no_other,
);
in_modes!([embedded = EmbeddedRecycle]:
    it_answers_before_there_is_a_daemon,
    it_outlives_its_daemon_and_says_what_was_lost,
    a_profile_that_cannot_be_built_is_not_promised,
);

fn description(mcp: &mut Mcp) -> String {
    mcp.request("tools/list", json!({}))["tools"][0]["description"].as_str().unwrap().to_owned()
}

fn every_revision_is_served(rig: &Rig) {
    for revision in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", MODERN] {
        let mut mcp = Mcp::spawn(rig.shared(), revision);
        let greeting = mcp.greet();
        if revision == MODERN {
            assert!(greeting["supportedVersions"].as_array().unwrap().contains(&MODERN.into()));
            let wanted = json!({"notifications": {"resourcesListChanged": true}});
            mcp.send("subscriptions/listen", wanted);
            mcp.receive(|message| message["method"] == "notifications/subscriptions/acknowledged");
        } else {
            assert_eq!(greeting["protocolVersion"], revision);
        }
        let tools = mcp.request("tools/list", json!({}))["tools"].as_array().unwrap().clone();
        assert_eq!(tools.len(), 14);
        for tool in tools {
            let name = tool["name"].as_str().unwrap();
            let only_reads = name.starts_with("list_") || name == "read_file";
            assert_eq!(tool["annotations"]["readOnlyHint"], only_reads, "{name}");
            assert!(tool["title"].is_string(), "{name}");
        }
        assert_eq!(mcp.run("open('made', 'w').write('hé'); print(6 * 7)")["output"], "42");
        mcp.receive(|message| message["method"] == "notifications/resources/list_changed");
        let uri = mcp.request("resources/list", json!({}))["resources"][0]["uri"].clone();
        assert_eq!(mcp.request("resources/read", json!({"uri": uri}))["contents"][0]["text"], "hé");
        assert!(mcp.hang_up().success());
    }
}

fn calls_sent_together_run_in_order(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    let mut send = |code: String| {
        mcp.send("tools/call", json!({"name": "execute_python_code", "arguments": {"code": code}}))
    };
    send("order = []".into());
    let last = (0..30).map(|number| send(format!("order += [{number}]; print(order)"))).max();
    assert_eq!(fields(&mcp.answer(last.unwrap()))["output"], (0..30).collect::<Value>());
}

fn a_cancelled_call_is_interrupted(rig: &Rig) {
    let mut mcp = Mcp::start(rig.shared());
    mcp.run("import time; began = time.monotonic()");
    let id = mcp.start_sleeping();
    mcp.notify("notifications/cancelled", &json!({"requestId": id}));
    assert_eq!(mcp.run("time.monotonic() - began < 80")["value"], "True");
}

fn sandboxes_go_with_their_client_and_are_listed_to_no_other(rig: &Rig) {
    let daemon = rig.shared();
    let (mut leaving, mut staying) = (Mcp::start(daemon), Mcp::start(daemon));
    let own = leaving.run("1")["sandbox_id"].clone();
    let made = leaving.call("create_sandbox", json!({}))["sandbox_id"].clone();
    staying.run("kept = 1");
    assert_eq!(leaving.call("list_sandboxes", json!({}))["count"], 2);
    assert_eq!(staying.call("list_sandboxes", json!({}))["count"], 1);

    leaving.start_sleeping();
    drop(leaving);
    let is_left = || daemon.sessions(false).iter().any(|it| own == it.id || made == it.id);
    eventually("its sandboxes are gone", || !is_left());
    assert_eq!(staying.run("kept")["value"], "1");
}

fn it_answers_before_there_is_a_daemon(rig: &Rig) {
    let home = rig.home().set("EMBERD_TIMEOUT", "7").set("EMBERD_MEMORY", "300m");
    // While this is held, a daemon seems to be starting.
    let lock = File::create(home.folder().join("emberd.sock.lock")).unwrap();
    lock.lock().unwrap();
    let mut mcp = Mcp::start(&home);
    assert!(description(&mut mcp).contains("still starting"));

    drop(lock);
    mcp.receive(|message| message["method"] == "notifications/tools/list_changed");
    let version = mcp.run("import platform; print('Python', platform.python_version())");
    let description = description(&mut mcp);
    for fact in [version["output"].as_str().unwrap(), "300 MiB", "7 s a call", "no network"] {
        assert!(description.contains(fact), "{description}");
    }
}

fn it_outlives_its_daemon_and_says_what_was_lost(rig: &Rig) {
    let home = rig.home();
    let mut mcp = Mcp::start(&home);
    mcp.run("lost = 1");
    home.cli(["restart"]).ok();
    assert_eq!(mcp.run("lost")["session_created"], false);
    home.cli(["stop"]).ok();
    mcp.refused("execute_python_code", json!({"code": "lost"}), &["are gone", "empty sandbox"]);
    assert_eq!(mcp.run("1")["session_created"], true);
    assert_eq!(mcp.run("1")["session_created"], false);
}

fn a_profile_that_cannot_be_built_is_not_promised(rig: &Rig) {
    let home = rig.home();
    let settings = home.write("mcp.env", "EMBERD_PACKAGES_UV=/bin/false\n");
    let home = home.unset("EMBERD_PACKAGES_STORE");
    let mut mcp = Mcp::spawn_with(&home, MODERN, &["--env-file", settings.to_str().unwrap()]);
    let cell = mcp.run("1");
    assert!(cell["notice"].as_str().unwrap().contains("only the standard library"), "{cell}");
    assert!(!description(&mut mcp).contains("pandas"));
}
