//! `emberd.toml` and `.env` as people write and save them.

use super::*;

#[test]
fn a_byte_order_mark_and_windows_line_ends_change_nothing() {
    let setup = server()
        .toml("\u{feff}cpus = 2\r\n[pool]\r\nsize = 1\r\n")
        .file(".env", "\u{feff}PORT=1 \r\n  export SANDBOX_USER = \"me\" # who\r\nAPI_KEY='a$b' ");
    let values = ["cpus", "pool.size", "port", "user"].map(|key| setup.value(key));
    assert_eq!(values, ["2", "1", "1", "me"]);
    assert_eq!(setup.settings().api_key.unwrap().expose(), "a$b");
}

#[test]
fn lines_for_other_programs_neither_fail_nor_hide_ours() {
    let text = "TITLE=Bob's app\nPORT=1\nsource other.sh\nURL=${BASE}/a\n#PORT=3\nPORT=2 # $5\n";
    assert_eq!(server().file(".env", text).value("port"), "2");
}

#[test]
fn an_unreadable_line_of_ours_is_an_error() {
    for line in ["API_KEY", "API_KEY: k", "API_KEY=a b", "API_KEY='k"] {
        server().file(".env", line).fails_with("`API_KEY` in .env: expected NAME=VALUE");
    }
    for line in ["API_KEY=ab$cd", "API_KEY=\"${KEY}\"", "API_KEY=\"a #$b\"", "API_KEY='a'$b"] {
        server().file(".env", line).fails_with("`API_KEY` in .env: `$` is not expanded");
    }
}

#[test]
fn a_virtual_environment_called_dot_env_is_not_read() {
    assert_eq!(server().file(".env/pyvenv.cfg", "").settings(), server().settings());
}

#[test]
fn a_relative_path_starts_from_its_file() {
    let setup = client().toml("state_dir = 'state'\npython = 'bin/python'");
    let settings = setup.settings();
    assert_eq!(settings.state_dir, setup.path("home/state"));
    assert_eq!(settings.python, setup.path("home/bin/python"));
}

#[test]
fn a_file_that_cannot_be_understood_says_where_and_why() {
    for (text, expected) in [
        ("port = 1\nmemory = 512m", "line 2 of home/emberd.toml is not valid TOML"),
        ("port = 1\nport = 2", "line 2 of home/emberd.toml is not valid TOML: duplicate key"),
        ("api_key = false", "`api_key` in home/emberd.toml: expected text in quotes"),
        ("timeout = true", "`timeout` in home/emberd.toml: expected a number of seconds"),
        ("pool = 4", "`pool` in home/emberd.toml must be a table"),
        ("[timeout]", "expected a value, not a table"),
        ("[profiles.'a b']", "bad value \"a b\" for `profiles.a b`"),
        ("[profiles.'a.b']", "unknown setting `profiles.a.b`"),
        ("profiles.a.preload = ['scikit-learn']", "\"scikit-learn\" is not a name that `import`"),
        ("profiles.a.preload = ['os;exit()']", "is not a name that `import` takes"),
        ("profiles.a.preload = true", "is not a name that `import` takes"),
        ("profiles.a.preload = [1]", "a list holds only text in quotes"),
    ] {
        client().toml(text).fails_with(expected);
    }
    server().file(".env", b"A=1\n# caf\xe9").fails_with("line 2 of .env is not UTF-8");
    server().file(".env", b"P\0O\0R\0T\0=\x001\0").fails_with("line 1 of .env is not UTF-8");
    client().set("EMBERD_CONFIG", "/dev/zero").fails_with("is over the limit of 1 MiB");
}
