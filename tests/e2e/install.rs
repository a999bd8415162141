//! The Debian package and the units in it. `tests/vm` installs them.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use emberd_testkit::{Exited, rig, skip};

const REPO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn has(program: &str) -> bool {
    which::which(program).inspect_err(|_| skip(&format!("no {program}"))).is_ok()
}

fn analyze(args: &[&str]) -> Exited {
    Exited::of(Command::new("systemd-analyze").args(args), b"")
}

#[test]
fn the_package_has_all_of_its_parts() {
    if !has("dpkg-shlibdeps") {
        return;
    }
    let home = rig!(EmbeddedRecycle).home().set("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let mut build = home.program(format!("{REPO}/packaging/deb/build"));
    let built = Exited::of(build.env("DEB_FOLDER", home.folder()).arg(home.binary()), b"");
    Exited::of(home.program("dpkg-deb").args(["--extract", built.ok().trim(), "root"]), b"").ok();
    let root = home.folder().join("root");
    for part in [
        "usr/bin/emberd",
        "usr/lib/systemd/system/emberd-http.socket",
        "usr/lib/systemd/user/emberd.service",
        "usr/lib/sysusers.d/emberd.conf",
        "usr/lib/emberd/keep-sessions.conf",
        "usr/share/bash-completion/completions/emberd",
        "usr/share/zsh/vendor-completions/_emberd",
        "usr/share/doc/emberd/examples/apparmor/emberd-container",
        "usr/share/man/man1/emberd-doctor.1.gz",
    ] {
        assert!(fs::metadata(root.join(part)).is_ok_and(|file| file.len() > 0), "{part}");
    }
    let settings = home.cli(["config", "--serve", "--config", "root/etc/emberd/service.toml"]);
    assert!(settings.ok().contains("socket_group"));
}

#[test]
fn the_script_takes_away_all_that_it_has_installed() {
    let home = rig!(EmbeddedRecycle).home();
    let install = |last: &std::path::Path| {
        let mut script = home.program(format!("{REPO}/packaging/install"));
        Exited::of(script.args(["--destdir", "a b", "--prefix", "/opt/e"]).arg(last), b"")
    };
    let files = || Exited::of(home.program("find").args(["a b", "-type", "f"]), b"").stdout;
    assert!(install("missing".as_ref()).failed(1).contains("cargo build"));
    install(home.binary()).ok();
    let unit = home.folder().join("a b/opt/e/lib/systemd/system/emberd.service");
    assert!(fs::read_to_string(unit).unwrap().contains("ExecStart=/opt/e/bin/emberd serve"));
    install("--uninstall".as_ref()).ok();
    assert_eq!(files(), "a b/etc/emberd/service.toml\n");
}

#[test]
fn the_service_is_hardened_but_refuses_no_call_that_a_sandbox_may_make() {
    if !has("systemd-analyze") {
        return;
    }
    let unit = format!("{REPO}/systemd/system/emberd.service");
    // The threshold is ten times the exposure that it prints.
    analyze(&["security", "--offline=true", "--threshold=40", &unit]).ok();

    let unit = fs::read_to_string(unit).unwrap();
    let groups = unit.lines().find_map(|line| line.strip_prefix("SystemCallFilter=~")).unwrap();
    let listed = analyze(&[vec!["syscall-filter"], groups.split(' ').collect()].concat());
    let refused: BTreeSet<_> = listed.ok().lines().map(str::trim).collect();
    assert!(refused.contains("reboot"));
    let policy: toml::Table =
        include_str!("../../agent/src/confine/syscalls.toml").parse().unwrap();
    for kind in ["allow", "restrict", "container"] {
        for rule in policy[kind].as_array().unwrap() {
            for call in rule["calls"].as_array().unwrap() {
                assert!(!refused.contains(call.as_str().unwrap()), "{call}");
            }
        }
    }
}
