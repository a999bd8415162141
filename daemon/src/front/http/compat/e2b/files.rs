//! envd's `/files`: a file's contents, in and out.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::{HeaderMap, Uri, header};
use axum::response::Response;
use emberd_proto::api::{Failure, ReadFile, SetAttributes, WriteFile};
use emberd_proto::codec::CHUNK;
use emberd_proto::link::MAX_LISTED_FILES;
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize, Serializer};
use tokio_util::io::{ReaderStream, StreamReader};

use super::access::Sandbox;
use super::filesystem::{ATTRIBUTE_PREFIX, absolute};
use crate::front::http::body::{self, Format};
use crate::front::http::compat::query;
use crate::front::http::error::Result;
use crate::front::http::{stream, transfer};

#[derive(Deserialize)]
struct Target {
    path: Option<String>,
}

#[derive(Serialize)]
struct Written {
    name: String,
    path: String,
    r#type: &'static str,
    #[serde(serialize_with = "shared")]
    metadata: Arc<Metadata>,
}

type Metadata = BTreeMap<String, String>;

pub(super) async fn read(Sandbox { id, requester }: Sandbox, uri: Uri) -> Result<Response> {
    let path = query::<Target>(&uri)?.path.ok_or_else(no_path)?;
    transfer::download(&requester, ReadFile { id, path: absolute(&path).into() }).await
}

pub(super) async fn write(sandbox: Sandbox, request: Request) -> Result<Response> {
    let (parts, mut body) = request.into_parts();
    let (Target { path }, metadata) = (query(&parts.uri)?, Arc::new(metadata(&parts.headers)));
    let header = |name| parts.headers.get(name).map_or(&[][..], |value| value.as_bytes());
    match header(header::CONTENT_ENCODING) {
        b"" | b"identity" => {}
        b"gzip" => {
            let packed = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
            let mut unpacked = GzipDecoder::new(packed);
            unpacked.multiple_members(true);
            body = Body::from_stream(ReaderStream::with_capacity(unpacked, CHUNK));
        }
        _ => return Err(Failure::invalid("the only content encoding is gzip").into()),
    }
    let owner = sandbox.requester.owner();
    if !header(header::CONTENT_TYPE).starts_with(b"multipart/") {
        let written = write_one(&sandbox, &path.ok_or_else(no_path)?, body, &metadata).await?;
        return stream::json(owner, [written]).await;
    }

    // The parser would hold a malformed form whole, so a form counts against the memory for bodies.
    let (whole, _memory) = body::read_whole(owner, body, Format::Bytes).await?;
    let malformed = |why| Failure::invalid(format!("the form is broken: {why}"));
    let form = Multipart::from_request(Request::from_parts(parts, whole.into()), &()).await;
    let (mut form, mut written) = (form.map_err(|it| malformed(it.body_text()))?, Vec::new());
    while let Some(part) = form.next_field().await.map_err(|it| malformed(it.body_text()))? {
        if part.name() != Some("file") {
            continue;
        }
        if written.len() == MAX_LISTED_FILES {
            return Err(malformed(format!("it has over {MAX_LISTED_FILES} files")).into());
        }
        // A signature covers the path in the URL, so a name in the form must not replace that.
        let path = path.as_deref().or(part.file_name()).ok_or_else(no_path)?.to_owned();
        let contents = part.bytes().await.map_err(|it| malformed(it.body_text()))?;
        written.push(write_one(&sandbox, &path, contents.into(), &metadata).await?);
    }
    stream::json(owner, written).await
}

async fn write_one(
    Sandbox { id, requester }: &Sandbox,
    path: &str,
    body: Body,
    metadata: &Arc<Metadata>,
) -> Result<Written> {
    let (path, size) = (absolute(path), body.size_hint().exact());
    transfer::upload(
        requester,
        WriteFile { id: id.clone(), path: path.clone().into(), size },
        body,
    )
    .await?;
    if !metadata.is_empty() {
        let attribute = |(key, value): (&String, &String)| {
            (format!("{ATTRIBUTE_PREFIX}{key}"), value.clone().into())
        };
        let attributes = metadata.iter().map(attribute).collect();
        requester
            .api
            .ask(SetAttributes { id: id.clone(), path: path.clone().into(), attributes })
            .await?;
    }
    let name = path.rsplit('/').next().unwrap_or_default().into();
    Ok(Written { name, path, r#type: "file", metadata: metadata.clone() })
}

fn metadata(headers: &HeaderMap) -> Metadata {
    let pairs = headers.iter().filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix("x-metadata-")?.into(), value.to_str().ok()?.into()))
    });
    pairs.collect()
}

fn no_path() -> Failure {
    Failure::invalid("the request names no `path`")
}

fn shared<S: Serializer>(metadata: &Arc<Metadata>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(metadata.iter())
}
