//! Locks, the cache and `emberd env`.

use std::{fs, thread};

use emberd_proto::Script;
use emberd_testkit::{Daemon, eventually, rig};
use nix::sys::signal::Signal;
use nix::unistd::Uid;

use super::{home, publish, publish_source, refusal, version};

fn builds(daemon: &Daemon) -> usize {
    daemon.log().matches("an environment's build ended").count()
}

/// The packages of each environment, the most recently used first.
fn cached(daemon: &Daemon) -> Vec<String> {
    let listed = daemon.cli(["env", "list", "--json"]).json();
    listed.as_array().unwrap().iter().map(|it| it["packages"][0].as_str().unwrap().into()).collect()
}

fn prune(daemon: &Daemon) {
    // A container lets go of its environment once it has been recycled.
    eventually("the store is empty", || {
        daemon.cli(["env", "prune"]).ok();
        cached(daemon).is_empty()
    });
}

#[test]
fn a_lock_holds_until_it_is_refreshed() {
    let home =
        home(&rig!(EmbeddedRecycle)).config("profiles.own = { packages = ['a'], preload = ['a'] }");
    publish(&home, "a-1.0", "", &[]);
    let daemon = home.serve();
    thread::scope(|scope| {
        for spelling in ["a", "A", " a # the same"] {
            scope.spawn(|| assert_eq!(version(&daemon, "a", spelling).unwrap(), "1.0"));
        }
    });
    eventually("the build is logged", || builds(&daemon) > 0);
    assert_eq!(builds(&daemon), 1);

    publish(&daemon, "a-2.0", "", &[]);
    prune(&daemon);
    assert_eq!(version(&daemon, "a", "a").unwrap(), "1.0");

    let in_profile = || daemon.run(Script::new("import a; print(a.version)").profile("own"));
    assert_eq!(in_profile().ok(), "1.0\n");
    daemon.cli(["env", "refresh"]).ok();
    assert_eq!(version(&daemon, "a", "a").unwrap(), "2.0");
    assert_eq!(in_profile().ok(), "2.0\n");

    fs::remove_file(daemon.folder().join("uv")).unwrap();
    fs::remove_dir_all(daemon.folder().join("wheels")).unwrap();
    assert_eq!(version(&daemon, "a", "a").unwrap(), "2.0", "it needs neither uv nor the index");
}

#[test]
fn a_wheel_that_has_changed_is_refused() {
    let home = home(&rig!(EmbeddedRecycle));
    publish(&home, "a-1.0", "", &[]);
    let daemon = home.serve();
    version(&daemon, "a", "a").unwrap();
    prune(&daemon);
    publish(&daemon, "a-1.0", "swapped = True", &[]);
    let failure = refusal(&daemon, "a");
    assert!(failure.message.contains("Hash mismatch"), "{failure}");
}

#[test]
fn the_store_keeps_to_its_size_and_spares_what_is_in_use() {
    let home = home(&rig!(EmbeddedRecycle)).set("EMBERD_PACKAGES_STORE_SIZE", "1m");
    // With its bytecode, each takes a quarter of the store.
    for name in ["a", "b", "c"] {
        publish(&home, &format!("{name}-1.0"), &format!("x = '{}'", "y".repeat(110_000)), &[]);
    }
    publish(&home, "d-1.0", "", &["a", "b", "c"]);
    let daemon = home.serve();
    let mut oldest = daemon.start(Script::new("print(); input(); import a").requirements(["a"]));
    oldest.read_line();
    for name in ["b", "c", "d"] {
        version(&daemon, name, name).unwrap();
    }
    let left = daemon.cli(["env", "list", "--json"]).json();
    let asked =
        left.as_array().unwrap().iter().map(|it| it["requirements"][0][0].as_str().unwrap());
    let asked: Vec<_> = asked.collect();
    assert!(asked.contains(&"a") && asked.contains(&"d") && !asked.contains(&"b"), "{left}");
    oldest.write_line("");
    oldest.finish().ok();
}

#[test]
fn a_kill_in_mid_build_leaves_nothing_behind() {
    let home = home(&rig!(EmbeddedRecycle));
    publish_source(&home, "slow-1.0", "import time; time.sleep(80)");
    let mut daemon = home.serve();
    let waiting = daemon.start(Script::new("").requirements(["slow"]));
    let scratch = daemon.folder().join("store/v1/scratch");
    let entries = || fs::read_dir(&scratch).unwrap().flatten();
    eventually("the build is under way", || {
        entries().any(|it| it.path().join("wanted.in").exists())
    });
    assert_eq!(daemon.run("print('still answering')").ok(), "still answering\n");
    daemon.kill(Signal::SIGKILL);
    assert!(waiting.try_finish().is_err());

    publish_source(&daemon, "slow-1.0", "");
    daemon.restart();
    assert_eq!(version(&daemon, "slow", "slow").unwrap(), "1.0");
    eventually("the remains are swept", || entries().count() == 0);
}

/// `archive`, with an empty program of this name at its end.
fn with_tool(archive: &[u8], name: &str) -> Vec<u8> {
    let mut longer = tar::Builder::new(archive[..archive.len() - 1024].to_vec());
    let mut header = tar::Header::new_gnu();
    header.set_size(0);
    header.set_mode(0o755);
    longer.append_data(&mut header, format!("tools/{name}"), &b""[..]).unwrap();
    longer.into_inner().unwrap()
}

#[test]
fn an_export_serves_a_host_without_a_network() {
    let rig = rig!(EmbeddedRecycle);
    let online = home(&rig);
    publish(&online, "a-1.0", "", &[]);
    let online = online.serve();
    version(&online, "a", "a").unwrap();
    let archive = online.cli(["env", "export", "-"]).stdout_bytes;

    let offline = home(&rig).unset("EMBERD_PACKAGES_UV").unset("EMBERD_PACKAGES_INDEX");
    let import = |bytes: &[u8]| {
        offline.write("all.tar", bytes);
        offline.cli(["env", "import", "all.tar"])
    };
    let mut newer = archive.clone();
    newer[512 + r#"{"format":"#.len()] = b'2';
    assert!(import(&newer).failed(125).contains("its format is version 2"));
    assert!(import(&archive[..archive.len() - 2048]).failed(125).contains("cut short"));
    assert!(import(b"hello").failed(125).contains("did not write it"));
    let mut relocked = archive.clone();
    let version = archive.windows(6).position(|it| it == b"a==1.0").unwrap() + 3;
    relocked[version] = b'2';
    assert!(import(&relocked).failed(125).contains("has been changed"));
    let uv = fs::read_link(offline.folder().join("uv")).unwrap();
    let forged = with_tool(&archive, uv.file_name().unwrap().to_str().unwrap());
    assert!(import(&forged).failed(125).contains("lacks the pinned hash"));
    assert_eq!(offline.cli(["env", "list"]).ok(), "");
    import(&with_tool(&archive, "stranger")).ok();
    assert!(!offline.package_store().join("tools/stranger").exists());
    import(&archive).ok();

    let cut_off = ["unshare", if Uid::effective().is_root() { "-n" } else { "-cn" }];
    let offline = offline.try_serve_under(&cut_off).unwrap();
    let script = Script::new("import subprocess; subprocess.run('a')").requirements(["a"]);
    assert_eq!(offline.run(script).ok(), "1.0\n");
}
