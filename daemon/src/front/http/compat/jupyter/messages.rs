//! Jupyter's messages, as its WebSocket carries them in JSON.

use std::collections::BTreeMap;
use std::time::SystemTime;

use emberd_proto::api::{Display, ErrorInfo};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::front::http::compat::cell;
use crate::types::timestamp;

const VERSION: &str = "5.3";

/// From the client.
#[derive(Deserialize)]
pub(super) struct Request {
    pub(super) header: Header,
    #[serde(default)]
    pub(super) content: Content,
    channel: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    msg_id: String,
    pub(super) msg_type: String,
    #[serde(default)]
    session: String,
    #[serde(default)]
    username: String,
    /// Some clients send a number.
    date: Option<Box<RawValue>>,
    #[serde(default)]
    version: String,
}

/// The fields of the requests that emberd answers.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Content {
    pub(super) code: String,
    pub(super) silent: bool,
    pub(super) stop_on_error: Option<bool>,
    pub(super) cursor_pos: Option<usize>,
}

/// To the client, without its headers.
pub(super) struct Message {
    kind: String,
    content: Box<RawValue>,
}

#[derive(Serialize)]
struct Wire<'a> {
    header: &'a Header,
    parent_header: &'a Header,
    msg_id: &'a str,
    msg_type: &'a str,
    channel: &'a str,
    metadata: Value,
    buffers: [(); 0],
    content: &'a RawValue,
}

#[derive(Serialize)]
struct Bundle {
    data: BTreeMap<String, Box<RawValue>>,
    metadata: Box<RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    execution_count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    transient: Option<Value>,
}

impl Message {
    pub(super) fn new(kind: &str, content: &impl Serialize) -> Self {
        Self { kind: kind.into(), content: to_raw_value(content).expect("it is plain data") }
    }

    pub(super) fn status(state: &str) -> Self {
        Self::new("status", &json!({"execution_state": state}))
    }

    pub(super) fn display(display: Display, cell_number: u64) -> Self {
        let kind = match display {
            Display { is_result: true, .. } => "execute_result",
            Display { is_update: true, .. } => "update_display_data",
            _ => "display_data",
        };
        let bundle = Bundle {
            data: display.data.into_iter().map(cell::as_json).collect(),
            metadata: RawValue::from_string(display.metadata)
                .or_else(|_| to_raw_value(&json!({})))
                .unwrap_or_default(),
            execution_count: display.is_result.then_some(cell_number),
            transient: display.display_id.map(|id| json!({"display_id": id})),
        };
        Self::new(kind, &bundle)
    }

    /// The text of this message, as an answer to `request` from the kernel `session`.
    pub(super) fn encode(&self, request: &Request, session: &str) -> String {
        let header = Header {
            msg_id: uuid::Uuid::new_v4().to_string(),
            msg_type: self.kind.clone(),
            session: session.into(),
            username: "emberd".into(),
            date: to_raw_value(&timestamp(SystemTime::now())).ok(),
            version: VERSION.into(),
        };
        let is_reply = self.kind.ends_with("_reply");
        let wire = Wire {
            header: &header,
            parent_header: &request.header,
            msg_id: &header.msg_id,
            msg_type: &self.kind,
            channel: if is_reply { request.channel.as_deref().unwrap_or("shell") } else { "iopub" },
            metadata: json!({}),
            buffers: [],
            content: &self.content,
        };
        serde_json::to_string(&wire).expect("it is plain data")
    }
}

pub(super) fn error(ErrorInfo { name, message, traceback }: &ErrorInfo) -> Value {
    json!({"status": "error", "ename": name, "evalue": message, "traceback": traceback})
}

pub(super) fn kernel_info(python_version: &str) -> Value {
    json!({
        "status": "ok",
        "protocol_version": VERSION,
        "implementation": "emberd",
        "implementation_version": env!("CARGO_PKG_VERSION"),
        "banner": format!("Python {python_version} in an emberd sandbox"),
        "help_links": [],
        "language_info": {
            "name": "python", "version": python_version, "mimetype": "text/x-python",
            "file_extension": ".py", "pygments_lexer": "ipython3", "nbconvert_exporter": "python",
        },
    })
}
