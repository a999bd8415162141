//! Replicas come, go and stall.

use emberd_testkit::host::{self, Signal};
use emberd_testkit::{Http, ReplicaSet, eventually};
use serde_json::json;

use super::{EXECUTE, SESSIONS, cell, create, eval, home, red, sandboxes};
use crate::http::Streaming;

/// Makes sessions with chosen ids through `entry`, until one lands on `home`. Each knows its `name`.
fn choose_until_one_is_on(home: &Http, entry: &Http, prefix: &str) -> String {
    let (before, mut id, mut tries) = (sandboxes(home), String::new(), 0);
    eventually("a chosen id lands there", || {
        tries += 1;
        id = format!("{prefix}-{tries}");
        cell(entry, &id, &format!("name = {id:?}")).json();
        let has_landed = sandboxes(home) > before;
        if !has_landed {
            entry.send("DELETE", &format!("{SESSIONS}/{id}"), b"").json();
        }
        has_landed
    });
    id
}

#[test]
fn sessions_stay_put_when_replicas_join_that_the_first_does_not_list() {
    let set = ReplicaSet::default();
    let first = home(&set, 0, 1).serve();
    let ids: Vec<_> = (0..6).map(|number| format!("early-{number}")).collect();
    for id in &ids {
        cell(&red(&first), id, &format!("name = {id:?}")).json();
    }
    let later = [1, 2].map(|place| home(&set, place, 3).serve());
    for (id, daemon) in ids.iter().zip(later.iter().cycle()) {
        assert_eq!(eval(&red(daemon), id, "name"), format!("'{id}'"));
    }
    assert_eq!(sandboxes(&red(&first)), 6);

    assert_eq!(eval(&red(&first), &create(&red(&later[1])), "1"), "1");
    choose_until_one_is_on(&red(&later[0]), &red(&first), "late");
    assert_eq!(red(&first).get(SESSIONS).json()["total"], 8);
}

#[test]
fn a_replica_that_dies_loses_its_own_sessions_and_nothing_else() {
    let set = ReplicaSet::default();
    let [survivor, mut victim] = [0, 1].map(|place| home(&set, place, 2).serve());
    let http = red(&survivor);
    let (kept, generated) = (create(&http), create(&red(&victim)));
    let chosen = choose_until_one_is_on(&red(&victim), &http, "doomed");
    let sleep = json!({"session_id": generated, "code": "print(1, end='', flush=True); __import__('time').sleep(600)"});
    let mut stream = Streaming::post(&http, EXECUTE, &sleep);
    stream.line();

    victim.kill(Signal::SIGKILL);
    let last = stream.line();
    assert_eq!(last["code"], "expired", "{last}");
    assert!(cell(&http, &generated, "1").refused(410).contains("its replica stopped"));
    assert_eq!(http.get(SESSIONS).json()["total"], 1);
    assert_eq!(cell(&http, &kept, "1").json()["session_created"], false);
    assert_eq!(cell(&http, &chosen, "1").json()["session_created"], true);

    // Another process at the same address is another replica.
    victim.restart();
    for http in [&http, &red(&victim)] {
        cell(http, &generated, "1").refused(410);
        assert_eq!(cell(http, &chosen, "1").json()["session_created"], false);
    }
    assert_eq!(eval(&http, &create(&red(&victim)), "1"), "1");
}

#[test]
fn a_replica_out_of_reach_is_never_taken_for_dead() {
    let set = ReplicaSet::default();
    let asker = home(&set, 0, 2).set("EMBERD_REPLICAS_TIMEOUT", "3").serve();
    let stalled = home(&set, 1, 2).serve();
    let http = red(&asker);
    let (near, far) = (create(&http), create(&red(&stalled)));
    let chosen = choose_until_one_is_on(&red(&stalled), &http, "far");

    host::signal(stalled.pid(), Signal::SIGSTOP);
    let in_flight = cell(&http, &far, "1");
    let refusals = [&far, &chosen, "new"].map(|id| cell(&http, id, "1"));
    let (list, unaffected) = (http.get(SESSIONS), cell(&http, &near, "1"));
    host::signal(stalled.pid(), Signal::SIGCONT);

    assert!(matches!(in_flight.status, 500 | 503), "{in_flight:?}");
    for reply in refusals.iter().chain([&list]) {
        assert!(reply.refused(503).contains("out of reach"));
    }
    assert_eq!(unaffected.json()["value"], "1");
    eventually("it is back", || http.get(SESSIONS).status == 200);
    assert_eq!(eval(&http, &chosen, "name"), format!("'{chosen}'"));
}

#[test]
fn a_replica_that_its_own_list_lacks_is_not_ready() {
    let daemon = home(&ReplicaSet::default(), 1, 1).serve();
    assert!(red(&daemon).get("/api/v1/ready").refused(503).contains("`replicas.peers`"));
    cell(&red(&daemon), "any", "1").refused(503);
}

#[test]
fn a_replica_that_is_stopping_is_given_no_new_session() {
    let set = ReplicaSet::default();
    let staying = home(&set, 0, 2).serve();
    let mut leaving = home(&set, 1, 2).set("EMBERD_DRAIN_TIMEOUT", "600").serve();
    let (http, going) = (red(&staying), red(&leaving));
    let (id, code) = (create(&going), "import time; print(1); time.sleep(600)");
    let mut held =
        Streaming::post(&http, EXECUTE, &json!({"session_id": id, "code": code, "timeout": 600}));
    held.line();

    host::signal(leaving.pid(), Signal::SIGTERM);
    eventually("it is unready", || going.get("/api/v1/ready").status == 503);
    for number in 0..6 {
        assert_eq!(eval(&http, &format!("new-{number}"), "1"), "1");
    }
    assert_eq!(sandboxes(&going), 1, "the cell that was passed on is still running");
    drop(held);
    assert!(leaving.wait().success());
    cell(&http, &id, "1").refused(410);
}
