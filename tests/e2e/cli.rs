//! The commands, as someone at a shell uses them.

mod daemons;
mod run;

use emberd_testkit::{Exited, Home, host, rig};
use insta::assert_snapshot;

/// What a command that failed with `code` said, without the parts that differ between runs.
#[track_caller]
fn complaint(home: &Home, exited: &Exited, code: i32) -> String {
    assert_eq!(exited.stdout, "");
    exited.failed(code).replace(&home.folder().display().to_string(), "~")
}

/// Runs a line of bash in a new folder, with the path of emberd in `$0`.
fn shell(home: &Home, line: &str) -> Exited {
    let folder = home.folder().join(host::unique_name());
    std::fs::create_dir(&folder).expect("our own folder");
    let mut bash = home.program("bash");
    Exited::of(bash.args(["--norc", "-c", line]).arg(home.binary()).current_dir(folder), b"")
}

#[test]
fn mistakes_are_named_before_any_daemon_starts() {
    let home = rig!(EmbeddedRecycle).home();
    let mistakes = [
        "$0 run missing.py",
        "$0 run .",
        "$0 run /dev/zero",
        "$0 run -c 1 --file missing.csv",
        "mkfifo pipe; $0 run -c 1 --file pipe",
        "touch x ../x; $0 run -c 1 --file x --file ../x",
        "touch file; $0 run -c 1 --out file",
        "$0 run -c 1 --timeout -1",
        "$0 run -c 1 --memory lots",
        "$0 run -c 1 --cpu-timeout nan",
        "$0 run -c 1 -e NAME",
        "EMBERD_TIMEOUTS=1 $0 run -c 1",
        "EMBERD_RUNTIME=lxc $0 serve",
        "$0 serve --config /missing/emberd.toml",
    ];
    let said =
        mistakes.map(|line| format!("$ {line}\n{}", complaint(&home, &shell(&home, line), 125)));
    assert_snapshot!(said.concat());
    assert!(!home.state_dir().exists());
}

#[test]
fn config_shows_each_value_and_its_origin() {
    let home = rig!(EmbeddedRecycle).home().config("cpus = 0.5").set("EMBERD_API_KEY", "hunter2");
    home.write(".env", "PORT=9\nMAX_MEMORY_MB=64\n");
    let rows = |args: &[&str]| {
        let text = home.cli(args).ok().replace(&home.folder().display().to_string(), "~");
        assert!(!text.contains("hunter2"));
        let is_wanted =
            |row: &&str| ["cpus ", "memory ", "reuse "].iter().any(|key| row.starts_with(key));
        let tidy = |row: &str| row.split_whitespace().collect::<Vec<_>>().join(" ");
        text.lines().filter(is_wanted).map(tidy).collect::<Vec<_>>()
    };
    assert_eq!(
        rows(&["config"]),
        ["cpus 0.5 (~/test.toml)", "memory 512 MiB (default)", "reuse recycle (EMBERD_REUSE)"]
    );
    assert_eq!(rows(&["config", "--serve"])[1], "memory 64 MiB (~/.env)");
}

#[test]
fn bash_completes_an_option() {
    let line = "source <($0 completions bash); COMP_WORDS=(emberd run --cpu); COMP_CWORD=2
                _emberd emberd --cpu run; echo $COMPREPLY";
    assert_eq!(shell(&rig!(EmbeddedRecycle).home(), line).ok(), "--cpu-timeout\n");
}
