//! Which engine the daemon finds, and what it does where that cannot start containers.

use std::env;
use std::os::unix::fs::symlink;

use emberd_testkit::{Exited, Home, Rig, in_modes};

in_modes!([docker = DockerRecycle]:
    the_current_context_is_followed,
    auto_does_without_an_engine_that_cannot_start_containers,
);

/// Gives the tests' engine a second address, in `home`.
fn other_address(home: &Home) -> String {
    let engine = env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
    let link = home.folder().join("engine.sock");
    symlink(engine.trim_start_matches("unix://"), &link).unwrap();
    format!("unix://{}", link.display())
}

fn the_current_context_is_followed(rig: &Rig) {
    let home = rig.home().unset("DOCKER_HOST").set("EMBERD_RUNTIME", "docker");
    let (config, host) = (home.folder().join("docker"), format!("host={}", other_address(&home)));
    let home = home.set("DOCKER_CONFIG", config);
    for args in [&["create", "other", "--docker", &host][..], &["use", "other"]] {
        Exited::of(home.program("docker").arg("context").args(args), b"").ok();
    }
    let daemon = home.serve();
    assert_eq!(daemon.run("print(1)").ok(), "1\n");
    assert!(daemon.log().contains("engine.sock"), "{}", daemon.log());
}

fn auto_does_without_an_engine_that_cannot_start_containers(rig: &Rig) {
    let home = |runtime| {
        let home = rig.home().unset("EMBERD_IMAGE").set("EMBERD_RUNTIME", runtime);
        let address = other_address(&home);
        home.set("DOCKER_HOST", address)
    };
    // The engine cannot see a state folder that is mounted for the daemon alone.
    let hidden = |home: Home| {
        let state = home.state_dir().to_str().unwrap().to_owned();
        let script = "mkdir -p \"$0\" && mount -t tmpfs -o mode=700 none \"$0\" && \
                      exec unshare --map-user=1000 --map-group=1000 \"$@\"";
        home.try_serve_under(&["unshare", "--map-root-user", "--mount", "sh", "-c", script, &state])
    };
    assert_eq!(home("auto").serve().status().runtime, rig.mode.runtime());
    let daemon = hidden(home("auto").set("EMBERD_CGROUPS", "off")).unwrap();
    assert_eq!((&*daemon.status().runtime, daemon.run("print(1)").ok()), ("embedded", "1\n"));
    let refusal =
        hidden(home(rig.mode.runtime()).set("EMBERD_REMOTE_ENGINE", "false")).unwrap_err();
    assert!(refusal.stderr.contains("cannot start a container"), "{refusal}");
}
