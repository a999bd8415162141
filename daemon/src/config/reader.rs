//! Fills each row of the table from the strongest layer that names it.

use std::collections::BTreeSet;

use emberd_proto::api::Failure;

use super::kinds::{Input, Kind};
use super::layers::{CONFIG_VARIABLE, Layer, PREFIX, Raw};
use super::{Entry, Machine, Origin, Scope, Secret};

/// Another name for a setting's variable.
#[derive(Clone, Copy)]
pub(super) struct Alias {
    pub(super) name: &'static str,
    /// Turns its value into the setting's own spelling, or into nothing.
    pub(super) translate: fn(&str) -> Result<Option<String>, &'static str>,
}

/// A row of the table. Its variable is its key in capitals: `pool.size` is `EMBERD_POOL_SIZE`.
pub(super) struct Row<T> {
    key: String,
    scope: Scope,
    kind: Kind<T>,
    aliases: Vec<Alias>,
}

pub(super) fn row<T>(key: impl Into<String>, scope: Scope, kind: Kind<T>) -> Row<T> {
    Row { key: key.into(), scope, kind, aliases: Vec::new() }
}

impl<T> Row<T> {
    /// Adds aliases, the strongest first.
    pub(super) fn or(mut self, aliases: impl IntoIterator<Item: Into<Alias>>) -> Self {
        self.aliases.extend(aliases.into_iter().map(Into::into));
        self
    }

    /// Profiles and keys have no variables, since their names are the operator's.
    fn variable(&self) -> Option<String> {
        let variable = format!("{PREFIX}{}", self.key.replace('.', "_").to_uppercase());
        (!self.key.starts_with("profiles.") && !self.key.starts_with("keys.")).then_some(variable)
    }

    /// The names that this row has in `layer`, the strongest first.
    fn names_in(&self, layer: &Layer) -> Vec<(String, Option<Alias>)> {
        if !layer.has_variables() {
            return vec![(self.key.clone(), None)];
        }
        let aliases = self.aliases.iter().map(|alias| (alias.name.into(), Some(*alias)));
        self.variable().map(|variable| (variable, None)).into_iter().chain(aliases).collect()
    }
}

impl From<&'static str> for Alias {
    fn from(name: &'static str) -> Self {
        Self { name, translate: |text| Ok(Some(text.into())) }
    }
}

pub(super) struct Reader<'a> {
    machine: &'a Machine,
    layers: Vec<Layer>,
    skips_request_scope: bool,
    entries: Vec<Entry>,
    /// Those that the table has asked for. Any other is a mistake.
    keys: BTreeSet<String>,
    variables: BTreeSet<String>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(machine: &'a Machine, layers: Vec<Layer>, skips_request_scope: bool) -> Self {
        let variables = [CONFIG_VARIABLE.into()].into();
        Self {
            machine,
            layers,
            skips_request_scope,
            entries: Vec::new(),
            keys: BTreeSet::new(),
            variables,
        }
    }

    pub(super) fn get<T>(&mut self, row: Row<T>, default: T) -> Result<T, Failure> {
        let (value, origin) = self.find(&row)?.unwrap_or((default, Origin::Default));
        self.record(row, Some(&value), origin);
        Ok(value)
    }

    pub(super) fn optional<T>(&mut self, row: Row<T>) -> Result<Option<T>, Failure> {
        let (value, origin) = self.find(&row)?.unzip();
        self.record(row, value.as_ref(), origin.unwrap_or(Origin::Default));
        Ok(value)
    }

    /// As [`Reader::get`], but a value that is only inherited gets no entry of its own.
    pub(super) fn inherit<T>(&mut self, row: Row<T>, inherited: T) -> Result<T, Failure> {
        let Some((value, origin)) = self.find(&row)? else { return Ok(inherited) };
        self.record(row, Some(&value), origin);
        Ok(value)
    }

    /// A variable that is no setting, from the environment or else from `.env`.
    pub(super) fn foreign_variable(&self, name: &str) -> Option<(Secret, Origin)> {
        let own = self.machine.variables.get(name).filter(|value| !value.is_empty());
        let own = own.map(|value| (value.to_string_lossy().into(), Origin::Variable(name.into())));
        let in_layer = |layer: &Layer| match layer.values.get(name)? {
            Raw::Text(text) if layer.has_variables() => Some((text.clone(), layer.origin(name))),
            _ => None,
        };
        own.or_else(|| self.layers.iter().find_map(in_layer))
            .map(|(text, from)| (Secret(text), from))
    }

    /// Whether a row that has been read was left at its default.
    pub(super) fn is_default(&self, key: &str) -> bool {
        self.entries.iter().any(|entry| entry.key == key && entry.origin == Origin::Default)
    }

    /// The names of the tables `[parent.NAME]` in every file.
    pub(super) fn tables<T: Ord>(
        &self,
        parent: &str,
        kind: &Kind<T>,
    ) -> Result<BTreeSet<T>, Failure> {
        let prefix = format!("{parent}.");
        let mut names = BTreeSet::new();
        for layer in &self.layers {
            for (key, _) in layer.values.iter().filter(|(_, raw)| **raw == Raw::Table) {
                if let Some(name) = key.strip_prefix(&prefix).filter(|name| !name.contains('.')) {
                    names.insert(self.parse(layer, key, kind, name, true)?);
                }
            }
        }
        Ok(names)
    }

    /// The entries, once it is sure that no layer holds a name that the table lacks.
    pub(super) fn finish(self) -> Result<Vec<Entry>, Failure> {
        for layer in &self.layers {
            layer.values.iter().try_for_each(|(name, raw)| self.check_known(layer, name, raw))?;
        }
        Ok(self.entries)
    }

    fn find<T>(&mut self, row: &Row<T>) -> Result<Option<(T, Origin)>, Failure> {
        self.keys.insert(row.key.clone());
        self.variables.extend(row.variable());
        if self.skips_request_scope && row.scope == Scope::Request {
            return Ok(None);
        }
        for layer in &self.layers {
            for (name, alias) in row.names_in(layer) {
                if let Some(value) = self.value_in(layer, &name, alias, &row.kind)? {
                    return Ok(Some((value, layer.origin(&name))));
                }
            }
        }
        Ok(None)
    }

    fn value_in<T>(
        &self,
        layer: &Layer,
        name: &str,
        alias: Option<Alias>,
        kind: &Kind<T>,
    ) -> Result<Option<T>, Failure> {
        let bad = |problem| {
            Failure::invalid(format!("bad value for {}: {problem}", layer.describe(name)))
        };
        let (text, is_quoted) = match layer.values.get(name) {
            None => return Ok(None),
            Some(Raw::Unreadable(problem)) => return Err(bad(*problem)),
            Some(Raw::Table) => return Err(bad("expected a value, not a table")),
            Some(Raw::Text(text)) if text.trim().is_empty() && kind.is_secret => return Ok(None),
            Some(Raw::Text(text)) => (text.trim(), true),
            Some(Raw::Unquoted(text)) => (text.as_str(), false),
        };
        let text = match alias {
            Some(alias) => (alias.translate)(text).map_err(bad)?,
            None => Some(text.into()),
        };
        text.map(|text| self.parse(layer, name, kind, &text, is_quoted)).transpose()
    }

    fn parse<T>(
        &self,
        layer: &Layer,
        name: &str,
        kind: &Kind<T>,
        text: &str,
        is_quoted: bool,
    ) -> Result<T, Failure> {
        let input =
            Input { text, is_quoted, base: layer.base(self.machine), machine: self.machine };
        (kind.parse)(&input).map_err(|problem| {
            let shown = if kind.is_secret { String::new() } else { format!(" {text:?}") };
            Failure::invalid(format!("bad value{shown} for {}: {problem}", layer.describe(name)))
        })
    }

    fn record<T>(&mut self, row: Row<T>, value: Option<&T>, origin: Origin) {
        let value = value.map(row.kind.show).unwrap_or_default();
        self.entries.push(Entry { key: row.key, value, origin, scope: row.scope });
    }

    fn check_known(&self, layer: &Layer, name: &str, raw: &Raw) -> Result<(), Failure> {
        let known = if layer.has_variables() { &self.variables } else { &self.keys };
        let is_foreign = layer.has_variables() && !name.to_uppercase().starts_with(PREFIX);
        if is_foreign || known.contains(name) {
            return Ok(());
        }
        let prefix = format!("{name}.");
        let is_section =
            known.range(prefix.clone()..).next().is_some_and(|key| key.starts_with(&prefix));
        let described = layer.describe(name);
        match (raw, is_section) {
            (Raw::Table, true) => Ok(()),
            (_, true) => Err(Failure::invalid(format!("{described} must be a table"))
                .with_hint(format!("write `[{name}]`, with its settings on the lines below"))),
            (_, false) => Err(Failure::invalid(format!("unknown setting {described}"))
                .with_hint(suggestion(name, known))),
        }
    }
}

fn suggestion(name: &str, known: &BTreeSet<String>) -> String {
    // In TOML a top-level key that follows a heading lands in that heading's table.
    if let Some((_, last)) = name.rsplit_once('.').filter(|(_, last)| known.contains(*last)) {
        return format!("`{last}` belongs above the first `[table]` in the file");
    }
    let name = name.to_lowercase();
    let distance = |other: &&str| strsim::osa_distance(&name, &other.to_lowercase());
    let sections = known.iter().filter_map(|key| Some(key.rsplit_once('.')?.0));
    let nearest = known.iter().map(String::as_str).chain(sections).min_by_key(distance);
    format!("the nearest known one is `{}`", nearest.unwrap_or_default())
}
