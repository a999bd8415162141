//! SIGHUP.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::process::Stdio;
use std::thread;

use emberd_proto::{Limit, Script, Status};
use emberd_testkit::host::{self, Signal};
use emberd_testkit::{Daemon, Rig, eventually, on_each_runtime, rig};
use serde_json::json;

use crate::probe::{Bystander, probe};

on_each_runtime!(new_requests_get_new_profiles_and_work_in_progress_keeps_its_own);

const SESSIONS: &str = "/api/v1/sessions";

/// Makes `settings` the daemon's file, and returns whether it took them.
fn reload(daemon: &Daemon, settings: &str) -> bool {
    let reloads = || daemon.metric("emberd_reloads_total", &[]);
    let before = reloads();
    daemon.write("test.toml", settings);
    host::signal(daemon.pid(), Signal::SIGHUP);
    eventually("it has reloaded", || reloads() > before);
    daemon.metric("emberd_reload_failed", &[]) == 0
}

fn new_requests_get_new_profiles_and_work_in_progress_keeps_its_own(rig: &Rig) {
    let home = rig.home().config("profiles.default.folders = ['shown:/data']\n[profiles.old]");
    home.write("shown/file", "");
    let daemon = home.serve();
    let look = "__import__('os').path.exists('/data/file')";
    let (session, run) = (daemon.session("default"), Bystander::start(&daemon));

    assert!(reload(&daemon, "timeout = 0.25\n[profiles.new]\npreload = ['decimal']\ntimeout = 60"));
    assert_eq!(daemon.run("while True: pass").hit(Limit::Time), Some(250));
    let patient = |code: &str| probe(code).timeout(emberd_testkit::PATIENCE);
    assert_eq!(daemon.run(patient(&format!("print({look})"))).ok(), "False\n");
    let preloaded = Script::new("import sys; print('decimal' in sys.modules)").profile("new");
    assert_eq!(daemon.run(preloaded).ok(), "True\n");
    daemon.try_run(Script::new("1").profile("old")).unwrap_err();
    assert!(daemon.status().settings.contains(&("timeout".into(), "0.25 s".into())));

    assert_eq!(session.eval(look), "True");
    run.assert_unharmed();
    drop(session);
    eventually("only the new pools are left", || {
        let pools = daemon.status().pools;
        let containers = pools.iter().map(|pool| u64::from(pool.ready + pool.paused)).sum::<u64>();
        pools.len() == 2 && daemon.metric("emberd_pool_containers", &[]) == containers
    });
}

#[test]
fn a_bad_file_changes_nothing_and_the_log_says_why() {
    let daemon = rig!(EmbeddedRecycle).home().config("api_key = 'old'").serve();
    let http = daemon.http();
    for (settings, why) in [
        ("api_key = 'new'\ntimeout = ", "is not valid TOML"),
        ("api_key = 'new'\ntimeuot = 1", "unknown setting `timeuot`"),
        ("api_key = 'new'\nprofiles.p.folders = ['state:/state']", "would expose"),
        (
            "api_key = 'new'\nprofiles.default.preload = ['absent']",
            "profile default does not start",
        ),
        ("", "would be left with none"),
    ] {
        assert!(!reload(&daemon, settings), "{settings}");
        eventually(why, || daemon.log().contains(why));
        assert_eq!(["old", "new"].map(|key| http.key(key).get(SESSIONS).status), [200, 401]);
    }
    daemon.run("1").ended(Status::Ok);

    assert!(reload(&daemon, "api_key = 'new'\ncores = 7"));
    assert_eq!(["old", "new"].map(|key| http.key(key).get(SESSIONS).status), [401, 200]);
    eventually("it names what waits", || daemon.log().contains("only at a restart: cores\n"));
}

#[test]
fn a_withdrawn_key_loses_its_connections_and_sessions_and_others_keep_theirs() {
    let slow = "profile = 'default'\nkeys.slow = { key = 's', rate = 1 }\n";
    let keys = format!("{slow}keys.gone.key = 'g'\nkeys.turned.key = 't1'");
    let daemon = rig!(EmbeddedRecycle).home().config(&keys).serve();
    let http = daemon.http();
    for key in ["s", "g", "t1"] {
        http.key(key).post(SESSIONS, &json!({"session_id": "mine"})).text();
    }
    let mut repl = daemon.command();
    repl.arg("repl").env("EMBERD_URL", daemon.url()).env("EMBERD_API_KEY", "t1");
    let piped = repl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut repl = piped.spawn().unwrap();
    let mut printed = BufReader::new(repl.stdout.take().unwrap()).lines();
    writeln!(repl.stdin.as_ref().unwrap(), "print('before')").unwrap();
    assert_eq!(printed.next().unwrap().unwrap(), "before");

    assert!(reload(&daemon, &format!("{slow}keys.turned.key = 't2'")));
    let statuses =
        ["s", "g", "t1", "t2"].map(|key| http.key(key).get("/api/v1/sessions/mine").status);
    assert_eq!(statuses, [200, 401, 401, 200]);
    http.key("s").post("/api/v1/runs", &json!({"code": "1"})).refused(429);
    assert_eq!(daemon.record("reason", "was lost: its key was withdrawn")["caller"], "keys.gone");

    writeln!(repl.stdin.take().unwrap(), "print('after')").unwrap();
    assert!(printed.next().is_none());
    assert!(!repl.wait_with_output().unwrap().status.success());
    assert_eq!(daemon.record("subject", "connection")["error"]["code"], "forbidden");
}

#[test]
fn a_request_that_waited_is_refused_once_its_key_is_withdrawn() {
    let home = rig!(EmbeddedRecycle).home().set("EMBERD_MAX_SANDBOXES", "1");
    let daemon = home.config("api_key = 'old'").serve();
    let (http, holder) = (daemon.http().key("old"), Bystander::start(&daemon));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| http.post("/api/v1/runs", &json!({"code": "1"})));
        eventually("it waits", || daemon.pool().queued == 1);
        assert!(reload(&daemon, "api_key = 'new'"));
        holder.assert_unharmed();
        assert_eq!(waiting.join().unwrap().refused(403), "the daemon's keys have changed");
    });
}

#[test]
fn folders_that_sessions_may_still_have_are_remembered() {
    let grant = |folder: &str| format!("profiles.default.folders = ['{folder}']\n");
    let home = rig!(EmbeddedRecycle).home();
    let home = home.config(&(grant("wide:/data:rw") + "profiles.p.folders = ['far/in:/data']"));
    home.write("wide/narrow/file", "");
    home.write("far/in/file", "");
    let daemon = home.serve();
    for nested in ["wide/narrow:/data:rw", "far:/data:rw"] {
        assert!(!reload(&daemon, &grant(nested)), "{nested}");
    }
    // An unchanged profile is not looked at again.
    let _door = UnixListener::bind(daemon.folder().join("wide/door")).unwrap();
    assert!(reload(&daemon, &(grant("wide:/data:rw") + "idle_timeout = 9")));
}
