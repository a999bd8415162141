//! The OpenAPI document, made from the table of routes and the types that they read and write.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::error::ErrorBody;
use super::stream::JSON;
use super::table::{Content, Route};

/// Each parameter: how a path names it, its name, its description and an example.
const PARAMETERS: &[[&str; 4]] = &[
    ["{session_id}", "session_id", "The session's name", "notebook"],
    ["{command_id}", "command_id", "A command's id, or its pid", "cmd-1"],
    [
        "{*path}",
        "path",
        "A path under /sandbox, or an absolute one that starts with %2F",
        "data.csv",
    ],
    ["{name}", "name", "The snapshot's name", "loaded"],
    ["{call_id}", "call_id", "From the call", "3f2b8c1e-5a47-4d09-9c63-7e1d2a4b6f80"],
];

/// A field that may be left out of a request is always there in a response, so each has its own.
struct Schemas {
    read: SchemaGenerator,
    written: SchemaGenerator,
}

pub(super) fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let mut schemas = Schemas {
        read: settings.clone().for_deserialize().into_generator(),
        written: settings.for_serialize().into_generator(),
    };
    let mut paths = json!({});
    for route in routes {
        let (path, method) = (route.path.replace('*', ""), route.method.as_str().to_lowercase());
        paths[path][method] = operation(route, &mut schemas);
    }
    let mut components = schemas.read.take_definitions(true);
    components.extend(schemas.written.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "emberd",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Runs untrusted Python in fresh sandboxes. MCP is served at /mcp.",
        },
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    })
}

fn operation(route: &Route, schemas: &mut Schemas) -> Value {
    let parameters = PARAMETERS.iter().filter(|[pattern, ..]| route.path.contains(pattern));
    let parameters = parameters.map(|[_, name, description, example]| {
        json!({
            "name": name, "in": "path", "required": true, "description": description,
            "schema": {"type": "string", "minLength": 1}, "example": example,
        })
    });
    let mut operation = json!({
        "operationId": route.id,
        "summary": route.summary,
        "parameters": parameters.collect::<Value>(),
    });
    if route.is_open {
        operation["security"] = json!([]);
    }
    if let Some((body, is_required)) = &route.request {
        let content = content([body], &mut schemas.read);
        operation["requestBody"] = json!({"required": is_required, "content": content});
    }
    for (&status, bodies) in &route.responses {
        operation["responses"][status.to_string()] =
            response(status, content(bodies, &mut schemas.written));
    }
    let error = json!({JSON: {"schema": schemas.written.subschema_for::<ErrorBody>()}});
    for status in refusals(route) {
        operation["responses"][status.to_string()] = response(status, error.clone());
    }
    operation
}

fn refusals(route: &Route) -> BTreeSet<u16> {
    let implied: [(bool, &[u16]); 4] = [
        (true, &[403]),
        (!route.is_open, &[400, 401, 500, 503]),
        (route.request.is_some(), &[408, 413]),
        (route.path.contains("{session_id}"), &[404, 410]),
    ];
    let implied = implied.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, all)| all);
    implied.chain(&route.refusals).copied().collect()
}

fn response(status: u16, content: Value) -> Value {
    let reason = StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
    Map::from_iter([("description".into(), reason.into()), ("content".into(), content)]).into()
}

fn content<'a>(
    bodies: impl IntoIterator<Item = &'a Content>,
    schemas: &mut SchemaGenerator,
) -> Value {
    let mut content = json!({});
    for body in bodies {
        content[body.media_type]["example"] = body.example.clone();
        if let Some(schema) = body.schema {
            content[body.media_type]["schema"] = schema(schemas).into();
        }
    }
    content
}
