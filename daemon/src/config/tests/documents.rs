//! The example file and the manual say what the table does.

use super::*;

#[test]
fn the_example_spells_out_the_defaults_and_adds_profiles() {
    let example = include_str!("../../../../examples/emberd.toml");
    let mut settings = server().toml(example).settings();
    assert_eq!(settings.profiles.remove("grading").unwrap().limits.millicpus, 500);
    let packages = settings.profiles.remove("scraping").unwrap().packages;
    assert_eq!(packages.brief(), ["beautifulsoup4", "lxml<7,>=5"]);
    assert_eq!(settings, server().settings());

    let is_setting = |rest: &&str| rest.starts_with(char::is_alphabetic);
    let lines =
        example.lines().map(|line| line.strip_prefix('#').filter(is_setting).unwrap_or(line));
    let uncommented = lines.collect::<Vec<_>>().join("\n");
    assert_eq!(server().toml(&uncommented).value("profile"), "grading");
}

#[test]
fn the_manual_has_a_row_for_every_setting() {
    let manual = include_str!("../../../../docs/configuration.md");
    let entries = client().load().entries;
    for Entry { key, .. } in entries.iter().filter(|entry| !entry.key.starts_with("profiles.")) {
        assert!(manual.contains(&format!("\n| `{key}` |")), "{key}");
    }
}
