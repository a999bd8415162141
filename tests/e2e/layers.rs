//! Imports point one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// From the top down. Each may import only from those after it.
const DAEMON: &str = "cli front cluster service scheduler environments sandbox runtime egress \
    telemetry config tls spool fair_semaphore platform types";

/// The first part of each path that starts with `crate::`, those in braces included.
fn imported(source: &str) -> Vec<&str> {
    let is_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut names = Vec::new();
    for (_, rest) in source.match_indices("crate::").map(|(at, it)| source.split_at(at + it.len()))
    {
        let paths = match rest.strip_prefix('{') {
            Some(group) => group.split_once('}').unwrap().0.split(',').collect(),
            None => vec![rest],
        };
        names.extend(paths.iter().filter_map(|path| path.trim().split(|it| !is_name(it)).next()));
    }
    names.retain(|name| !name.is_empty());
    names
}

/// Each import below `folder` that does not point down `order`.
fn upward_imports(folder: &Path, order: &str) -> Vec<String> {
    let rank = |name: &str| order.split_whitespace().position(|layer| layer == name);
    let mut found = Vec::new();
    for entry in walkdir::WalkDir::new(folder) {
        let path = entry.unwrap().into_path();
        let below = path.strip_prefix(folder).unwrap();
        let layer = below.iter().next().and_then(|top| Path::new(top).file_stem()?.to_str());
        let Some(layer) = layer.filter(|it| !["lib", "main"].contains(it)) else { continue };
        let own = rank(layer).unwrap_or_else(|| panic!("{layer} has no place among the layers"));
        if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(&path).unwrap();
            let upward = imported(&source).into_iter().filter(|name| rank(name) < Some(own));
            found.extend(upward.map(|name| format!("{} imports {name}", below.display())));
        }
    }
    found
}

#[test]
fn the_daemons_layers_import_only_from_those_below() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(upward_imports(&source, DAEMON), [""; 0]);
    let upside_down = DAEMON.split_whitespace().rev().collect::<Vec<_>>().join(" ");
    assert!(upward_imports(&source, &upside_down).contains(&"spool.rs imports types".into()));
}

/// The source of each of the agent's modules, such as `exec::meter`, with that of those inside it.
/// Each path in it is made to start from the crate.
fn agent_modules() -> BTreeMap<String, String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../agent/src");
    let mut modules = BTreeMap::<_, String>::new();
    for entry in walkdir::WalkDir::new(&folder).min_depth(2) {
        let path = entry.unwrap().into_path();
        let Some(name) = path.strip_prefix(&folder).unwrap().to_str().unwrap().strip_suffix(".rs")
        else {
            continue;
        };
        let parts: Vec<_> = name.split('/').filter(|part| *part != "mod").collect();
        let from_crate = |parts: &[&str]| format!("crate::{}::", parts.join("::"));
        let source = fs::read_to_string(&path).unwrap();
        let code = source
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect::<Vec<_>>()
            .join("\n");
        let code = code
            .replace("super::", &from_crate(&parts[..parts.len() - 1]))
            .replace("self::", &from_crate(&parts));
        *modules.entry(parts[..parts.len().min(2)].join("::")).or_default() += &code;
    }
    modules
}

/// What is left of `imports` once every module that is on no cycle has been taken out.
fn cycles(mut imports: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    let is_leaf = |imports: &BTreeMap<_, _>, used: &BTreeSet<_>| {
        used.iter().all(|it| !imports.contains_key(it))
    };
    while let Some(leaf) =
        imports.iter().find(|(_, used)| is_leaf(&imports, used)).map(|it| it.0.clone())
    {
        imports.remove(&leaf);
    }
    imports.into_keys().collect()
}

#[test]
fn the_agents_confinement_stands_alone_and_no_import_goes_round() {
    let (modules, mut imports) = (agent_modules(), BTreeMap::new());
    for (name, source) in &modules {
        let mut used = BTreeSet::new();
        for layer in ["confine", "exec"] {
            let below = source.replace("crate::", "").replace(&format!("{layer}::"), "crate::");
            // A name that is no module's is an item of the layer's own `mod.rs`.
            let module =
                |item| Some(format!("{layer}::{item}")).filter(|it| modules.contains_key(it));
            used.extend(
                imported(&below).into_iter().map(|item| module(item).unwrap_or(layer.into())),
            );
        }
        used.remove(name);
        assert!(
            name.starts_with("exec") || used.iter().all(|it| it.starts_with("confine")),
            "{name} imports {used:?}"
        );
        assert_eq!(source.contains("unsafe"), name == "confine::sys", "`unsafe` in {name}");
        imports.insert(name.clone(), used);
    }
    assert_eq!(cycles(imports.clone()), [""; 0]);
    imports.get_mut("exec::meter").unwrap().insert("exec::server".into());
    assert!(cycles(imports).contains(&"exec::sandbox".into()));
}
