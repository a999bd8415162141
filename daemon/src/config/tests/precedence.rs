//! Which place wins, and which places a command reads.

use std::time::Duration;

use super::*;

#[test]
fn each_place_beats_those_below_it() {
    let setup = server()
        .flag("port", "1")
        .set("EMBERD_PORT", "2")
        .set("EMBERD_CPUS", "2")
        .file(".env", "EMBERD_PORT=3\nEMBERD_CPUS=3\nEMBERD_PROCESSES=3")
        .toml("port = 4\ncpus = 4\nprocesses = 4\npool.size = 4")
        .file(SYSTEM_FILE, "port = 5\nprocesses = 5\n[pool]\nsize = 5\nqueue = 5");
    let loaded = setup.load();
    for (key, value, origin) in [
        ("port", "1", Origin::Flag),
        ("cpus", "2", Origin::Variable("EMBERD_CPUS".into())),
        ("processes", "3", Origin::EnvFile(setup.path(".env"))),
        ("pool.size", "4", Origin::File(setup.path(USER_FILE))),
        ("pool.queue", "5", Origin::File(setup.path(SYSTEM_FILE))),
        ("pool.thawed", "3", Origin::Default),
    ] {
        let entry = loaded.entry(key).unwrap();
        assert_eq!((entry.value.as_str(), &entry.origin), (value, &origin), "{key}");
    }
}

#[test]
fn a_client_ignores_the_env_file_and_aliases_unless_given_one() {
    let mut setup = client().set("PORT", "1").set("DEBUG", "*").file(".env", "EMBERD_CPUS=x");
    assert_eq!(setup.settings(), client().settings());

    setup = setup.set("DEBUG", "false").file("other.env", "API_KEY=k");
    setup.sources.env_file = Some("other.env".into());
    let settings = setup.settings();
    assert_eq!((settings.port, settings.api_key.unwrap().expose()), (1, "k"));
}

#[test]
fn every_alias_sets_its_key() {
    for (alias, text, key, value) in [
        ("HOST", "localhost", "host", "127.0.0.1"),
        ("HOST", "[::1]", "host", "::1"),
        ("PORT", "80", "port", "80"),
        ("API_KEY", "k", "api_key", "<redacted>"),
        ("DOCKER_IMAGE", "python:3.12", "image", "python:3.12"),
        ("MAX_SANDBOXES", "7", "max_sandboxes", "7"),
        ("MAX_KERNELS", "7", "max_sandboxes", "7"),
        ("MAX_EXECUTION_TIME", "900", "timeout", "900 s"),
        ("MAX_EXECUTION_TIME", "900", "max_timeout", "900 s"),
        ("EXECUTION_TIMEOUT", "7", "timeout", "7 s"),
        ("EXECUTION_TIMEOUT", "7", "max_timeout", "600 s"),
        ("SANDBOX_TIMEOUT", "7", "idle_timeout", "7 s"),
        ("KERNEL_TIMEOUT", "7", "idle_timeout", "7 s"),
        ("MAX_MEMORY_MB", "100", "memory", "100 MiB"),
        ("SANDBOX_MEMORY_LIMIT", "1g", "memory", "1 GiB"),
        ("SANDBOX_MEMORY_LIMIT", "268435456", "memory", "256 MiB"),
        ("SANDBOX_CPU_LIMIT", "0.5", "cpus", "0.5"),
        ("SANDBOX_USER", "runner", "user", "runner"),
        ("LOG_LEVEL", "WARNING", "log", "warn"),
        ("LOG_LEVEL", "Critical", "log", "error"),
        ("DEBUG", "True", "log", "debug"),
    ] {
        assert_eq!(server().set(alias, text).value(key), value, "{alias}={text}");
    }
}

#[test]
fn our_name_beats_its_alias_and_debug_beats_a_level_only_when_true() {
    assert_eq!(server().set("PORT", "x").set("EMBERD_PORT", "2").value("port"), "2");
    let with_level = || server().set("LOG_LEVEL", "ERROR");
    assert_eq!(with_level().set("DEBUG", "true").value("log"), "debug");
    assert_eq!(with_level().set("DEBUG", "false").value("log"), "error");
    assert_eq!(with_level().set("DEBUG", "app:*").set("EMBERD_LOG", "off").value("log"), "off");
    with_level().set("DEBUG", "app:*").fails_with("`DEBUG`: expected true or false");
}

#[test]
fn an_empty_key_is_none_and_does_not_switch_off_another() {
    let setup = server().set("EMBERD_API_KEY", "").file(".env", "API_KEY=\nPORT= # none");
    let setup = setup.toml("api_key = ''");
    assert_eq!(setup.settings(), server().settings());
    assert_eq!(setup.file(SYSTEM_FILE, "api_key = 'k'").settings().api_key.unwrap().expose(), "k");
}

#[test]
fn a_named_file_replaces_the_usual_ones_and_must_exist() {
    let setup = client().toml("cpus = 2").file("a.toml", "port = 1").file("b.toml", "port = 2");
    let mut setup = setup.set("EMBERD_CONFIG", "a.toml");
    assert_eq!([setup.value("port"), setup.value("cpus")], ["1", "1"]);
    setup.sources.config_file = Some("b.toml".into());
    assert_eq!(setup.value("port"), "2");
    setup.sources.config_file = Some("c.toml".into());
    setup.fails_with("cannot read c.toml: No such file");
    setup.sources.env_file = Some("c.env".into());
    setup.fails_with("cannot read c.env: No such file");
}

#[test]
fn a_profile_inherits_what_it_does_not_set() {
    let setup = client()
        .set("EMBERD_TIMEOUT", "9")
        .toml("[profiles.a]\npreload = ['os.path']\ncpus = 0.25\n[profiles.b]")
        .file(
            SYSTEM_FILE,
            "[profiles.a]\ncpus = 2\nprocesses = 5\n[profiles.default]\npreload = []",
        );
    let Loaded { settings, entries } = setup.load();
    let [a, b, default] = ["a", "b", "default"].map(|name| &settings.profiles[name]);
    assert_eq!(default.limits.timeout, Duration::from_secs(9));
    assert_eq!(a.limits, Limits { millicpus: 250, processes: 5, ..default.limits });
    assert_eq!(b.limits, default.limits);
    assert_eq!(a.preload, ["os.path"]);
    assert_eq!((b.preload.len(), default.preload.len()), (12, 0));
    let own = entries.iter().filter_map(|entry| entry.key.strip_prefix("profiles.a."));
    assert_eq!(own.collect::<Vec<_>>(), ["preload", "cpus", "processes"]);
}

#[test]
fn a_requests_flags_change_nothing_that_the_daemon_fixes() {
    let fixed = |setup: Setup| {
        let entries = setup.set("EMBERD_MAX_SANDBOXES", "8").load().entries.into_iter();
        entries.filter(|entry| entry.scope == Scope::Daemon).collect::<Vec<_>>()
    };
    // Even ones that only a daemon with other settings could accept.
    let flags = client().flag("timeout", "900").flag("memory", "8192").flag("profile", "theirs");
    assert_eq!(fixed(flags), fixed(client()));
}
