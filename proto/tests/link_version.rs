//! A daemon drives the agents of earlier builds, so the link's messages may grow but not change.

use emberd_proto::link::takeover::LINK_VERSION;

/// Without comments, spaces or optional commas, so that only the definitions count.
fn bare(source: &str) -> String {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.flat_map(str::split_whitespace).collect::<String>().replace(",}", "}")
}

#[test]
fn the_messages_are_those_of_this_version() {
    let source = bare(concat!(
        include_str!("../src/link/job.rs"),
        include_str!("../src/link/messages.rs"),
        include_str!("../src/link/setup.rs"),
        include_str!("../src/link/workspace.rs"),
        include_str!("../src/link/mux.rs")
    ));
    let mut pinned = include_str!("link_version.txt").lines();
    assert_eq!(pinned.next(), Some(&*format!("version {LINK_VERSION}")));
    for definition in pinned {
        // An enum may gain variants at its end.
        let fixed = if definition.starts_with("enum") {
            &definition[..definition.len() - 1]
        } else {
            definition
        };
        assert!(
            source.contains(&bare(fixed)),
            "this has changed, so raise LINK_VERSION and bring link_version.txt up to date: {definition}"
        );
    }
}
