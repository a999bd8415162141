//! A tool's arguments. Every complaint names the argument.

use std::time::Duration;

use emberd_proto::Failure;
use rmcp::model::JsonObject;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::text;

pub(super) struct Arguments(JsonObject);

fn wrong(name: &str, problem: &str) -> Failure {
    let problem = text::cut(problem, 200, "see the call");
    Failure::invalid(format!("the argument `{name}` is wrong: {problem}"))
}

impl Arguments {
    /// Refuses an argument that the tool's `schema` does not have. A null is no argument.
    pub(super) fn new(mut given: JsonObject, schema: &JsonObject) -> Result<Self, Failure> {
        given.retain(|_, value| !value.is_null());
        let properties = schema.get("properties").and_then(Value::as_object);
        let known: Vec<&str> =
            properties.into_iter().flat_map(JsonObject::keys).map(String::as_str).collect();
        let is_alias = |name: &str| name == "session_id" && known.contains(&"sandbox_id");
        match given.keys().find(|name| !known.contains(&name.as_str()) && !is_alias(name)) {
            Some(name) => Err(Failure::invalid(format!("there is no argument `{name:.100}`"))
                .with_hint(format!("the arguments are {}", known.join(", ")))),
            None => Ok(Self(given)),
        }
    }

    pub(super) fn optional<T: DeserializeOwned>(
        &mut self,
        name: &str,
    ) -> Result<Option<T>, Failure> {
        let value = self.0.remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| wrong(name, &error.to_string()))
    }

    pub(super) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Failure> {
        let missing = || Failure::invalid(format!("the argument `{name}` is missing"));
        self.optional(name)?.ok_or_else(missing)
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<bool, Failure> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    pub(super) fn timeout(&mut self) -> Result<Option<Duration>, Failure> {
        let Some(value) = self.0.remove("timeout") else { return Ok(None) };
        let time = value.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        match time.filter(|time| !time.is_zero()) {
            None => Err(wrong("timeout", &format!("{value} is not a positive number of seconds"))),
            time => Ok(time),
        }
    }

    /// Models fill in an empty string for an id that they do not have.
    pub(super) fn sandbox_id(&mut self) -> Result<Option<String>, Failure> {
        let mut take = |name| Ok(self.optional::<String>(name)?.filter(|id| !id.is_empty()));
        let ids: [Result<_, Failure>; 2] = [take("sandbox_id"), take("session_id")];
        let [id, alias] = ids;
        match (id?, alias?) {
            (Some(id), Some(alias)) if id != alias => {
                Err(wrong("session_id", "it is another name for `sandbox_id`, and the two differ"))
            }
            (id, alias) => Ok(id.or(alias)),
        }
    }
}

/// `path` as the session takes it. Code in the sandbox sees its files under `/sandbox`.
pub(super) fn relative(path: &str) -> &str {
    match path.strip_prefix("/sandbox") {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
        _ => path,
    }
}
