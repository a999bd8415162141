//! `emberd doctor`

use emberd_testkit::{Exited, Rig, engine, eventually, in_every_mode, in_modes, rig};
use serde_json::Value;

in_every_mode!(every_guard_is_found_in_force);
in_modes!([docker = DockerRecycle, docker_never = DockerNever]: only_explained_deviations_pass_the_benchmark);
in_modes!([docker = DockerRecycle]: a_missing_image_is_found, an_empty_pool_is_explained);

fn findings(exited: &Exited) -> Vec<Value> {
    let report: Value = serde_json::from_str(&exited.stdout).unwrap();
    assert_eq!(report["healthy"], exited.code() == 0, "{exited}");
    report["findings"].as_array().unwrap().clone()
}

fn finding(exited: &Exited, check: &str) -> Value {
    let found = findings(exited).into_iter().find(|finding| finding["check"] == check);
    found.unwrap_or_else(|| panic!("no {check}: {exited}"))
}

fn with_status(exited: &Exited, status: &str) -> Vec<String> {
    let matching = findings(exited).into_iter().filter(|finding| finding["status"] == status);
    matching.map(|finding| finding["check"].as_str().unwrap().to_owned()).collect()
}

fn every_guard_is_found_in_force(rig: &Rig) {
    let report = rig.shared().cli(["doctor", "--json", "--profile", "tight"]);
    report.ok();
    let passed = with_status(&report, "ok");
    let guards = ["identity", "seccomp", "files", "network", "neighbours", "process limit"];
    for check in guards.iter().chain(&["disk limit", "time limit", "memory limit", "signals"]) {
        assert!(passed.iter().any(|it| it == check), "{check}: {report}");
    }
    assert_eq!(finding(&report, "disk limit")["detail"], "each scratch folder holds 4 MiB");
    let has_watchdog = rig.shared().status().limits == "watchdog";
    assert_eq!(finding(&report, "cgroups")["status"], if has_watchdog { "warn" } else { "ok" });
}

#[test]
fn landlock_is_found_only_where_it_is() {
    let home = rig!(EmbeddedRecycle).home();
    let version = "import ctypes; print(ctypes.CDLL(None).syscall(444, None, 0, 1) > 1)";
    let kernel = Exited::of(home.program(home.python()).args(["-c", version]), b"");
    let expected = if kernel.ok() == "True\n" { "ok" } else { "warn" };
    assert_eq!(finding(&home.cli(["doctor", "--json"]), "landlock")["status"], expected);
    // It has stopped the daemon that it started.
    home.cli(["status"]).failed(1);
}

#[test]
fn what_keeps_a_daemon_from_starting_is_named_with_its_fix() {
    for (variable, value, check, fix) in [
        ("EMBERD_TIMEOUT", "soon", "settings", ""),
        ("EMBERD_PYTHON", "/no/such/python", "daemon", "EMBERD_PYTHON"),
        ("EMBERD_RUNTIME", "podman", "engine", "podman.socket"),
    ] {
        let home = rig!(EmbeddedRecycle).home().set(variable, value);
        let nowhere = format!("unix://{}/no.sock", home.folder().display());
        let home = home.set("DOCKER_HOST", nowhere);
        let found = finding(&home.cli(["doctor", "--json"]), check);
        assert_eq!(found["status"], "fail");
        assert!(found["fix"].as_str().unwrap().contains(fix), "{found}");
        let text = home.cli(["doctor"]);
        assert!(text.code() == 1 && text.stdout.contains(&format!("FAIL  {check}")), "{text}");
    }
}

fn a_missing_image_is_found(rig: &Rig) {
    // No registry can have this name, so nothing is pulled.
    let home = rig.home().set("EMBERD_IMAGE", format!("sha256:{}", "0".repeat(64)));
    let report = home.cli(["doctor", "--json"]);
    assert_eq!(finding(&report, "engine")["status"], "ok");
    assert_eq!(with_status(&report, "fail"), ["image", "daemon"]);
}

fn only_explained_deviations_pass_the_benchmark(rig: &Rig) {
    let daemon = rig.home().set("EMBERD_POOL_SIZE", "1").serve();
    // Under `never`, this leaves the daemon without a container for a moment.
    daemon.cli(["run", "-c", "pass"]).ok();
    let report = daemon.cli(["doctor", "--json", "--compliance"]);
    report.ok();
    let mut deviations = vec!["5.12 CPU priority", "5.15 restarts"];
    deviations.extend(rig.mode.recycles().then_some("5.22 seccomp"));
    deviations.extend(["5.27 health check", "5.28 image version"]);
    assert_eq!(with_status(&report, "warn"), deviations);

    // One with the daemon's label and the engine's defaults. The home's janitor removes it.
    let label = format!("--label=emberd.socket={}", daemon.socket().display());
    let stock = ["run", "--detach", "--network=none", &label].into_iter();
    engine::docker(stock.chain(engine::MODEST_LIMITS).chain([engine::IMAGE, "sleep", "300"])).ok();
    let broken = with_status(&daemon.cli(["doctor", "--json", "--compliance"]), "fail");
    for item in ["5.4 capabilities", "5.11 memory", "5.13 root file system", "5.26 new privileges"]
    {
        assert!(broken.iter().any(|it| it == item), "{item}: {broken:?}");
    }
}

fn an_empty_pool_is_explained(rig: &Rig) {
    let daemon = rig.home().set("EMBERD_POOL_SIZE", "0").set("EMBERD_POOL_SHRINK_AFTER", "0.1");
    let daemon = daemon.serve();
    eventually("it has no container", || daemon.containers().is_empty());
    // The setting is the daemon's, and this command does not have it.
    let mut doctor = daemon.program(daemon.binary());
    doctor.args(["doctor", "--compliance"]).env_remove("EMBERD_POOL_SIZE");
    let report = Exited::of(&mut doctor, b"");
    assert!(report.stdout.contains("set `pool.size` to 1 or more"), "{report}");
}

#[test]
fn the_benchmark_is_not_passed_without_containers() {
    let report = rig!(EmbeddedRecycle).shared().cli(["doctor", "--json", "--compliance"]);
    assert_eq!(with_status(&report, "fail"), ["containers"]);
}
