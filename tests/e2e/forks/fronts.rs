//! Snapshots and forks over HTTP.

use emberd_testkit::rig;
use serde_json::{Value, json};

#[test]
fn each_route_does_its_work_for_its_own_key_alone() {
    let keys =
        "profile = 'default'\n[keys.red]\nkey = 'red-secret'\n[keys.blue]\nkey = 'blue-secret'";
    let daemon = rig!(EmbeddedRecycle).home().config(keys).serve();
    let [red, blue] = ["red-secret", "blue-secret"].map(|key| daemon.http().key(key));
    let eval = |id: &Value, code: &str| {
        let cell = json!({"session_id": id, "code": code});
        red.header("Accept: application/json").post("/api/v1/execute", &cell).json()["value"].take()
    };
    let (parent, route) =
        (&json!("parent"), |rest: &str| format!("/api/v1/sessions/parent/{rest}"));
    let one = json!({"name": "one"});

    eval(parent, "x = 1");
    let saved = red.post(&route("snapshots"), &one).json();
    assert_eq!(
        json!([saved["session_id"], saved["name"], saved["keep"]]),
        json!(["parent", "one", false])
    );
    red.post(&route("snapshots"), &one).refused(409);
    assert!(
        red.post(&route("snapshots"), &json!({"name": "a/b"}))
            .refused(400)
            .contains("name a snapshot")
    );
    for list in [&route("snapshots"), "/api/v1/snapshots"] {
        assert_eq!(red.get(list).json(), json!({"snapshots": [saved]}));
    }
    assert_eq!(blue.get("/api/v1/snapshots").json(), json!({"snapshots": []}));
    blue.post(&route("fork"), &json!({"snapshot": "one"})).refused(404);
    blue.send("DELETE", &route("snapshots/one"), b"").refused(404);

    eval(parent, "x = 2");
    assert_eq!(eval(&red.send("POST", &route("fork"), b"").json()["session_ids"][0], "x"), "2");
    let wanted = json!({"count": 2, "snapshot": "one", "idle_timeout": 77});
    let second = &red.post(&route("fork"), &wanted).json()["session_ids"][1];
    assert_eq!(eval(second, "x"), "1");
    let described = red.get(&format!("/api/v1/sessions/{}", second.as_str().unwrap())).json();
    assert_eq!(described["idle_timeout"], 77.0);

    red.post(&route("restore"), &one).json();
    assert_eq!(eval(parent, "x"), "1");
    red.send("DELETE", &route("snapshots/one"), b"").json();
    red.post(&route("restore"), &one).refused(404);
}
