//! A session's files, as raw bytes that are never held whole.

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::http::Method;
use axum::response::Response;
use emberd_proto::api::{DeleteFile, ListFiles, ReadFile, WriteFile};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::Requester;
use super::sessions::{Done, Target};
use crate::front::http::error::Result;
use crate::front::http::stream;
use crate::front::http::table::{Content, Route};
use crate::front::http::transfer::{BYTES, download, upload};
use crate::front::json::File;
use crate::service::CapturedFile;

const FILE: &str = "/api/v1/sessions/{session_id}/files/{*path}";

#[derive(Serialize, JsonSchema)]
struct FileList {
    files: Vec<File>,
    /// Whether there are more files than a list may have.
    truncated: bool,
}

pub(super) fn routes() -> Vec<Route> {
    let file = json!({"path": "data.csv", "size": 4});
    vec![
        Route::new(Method::GET, "/api/v1/sessions/{session_id}/files", "list_files", list)
            .about("List the files under /sandbox")
            .gives(200, Content::json::<FileList>(json!({"files": [file], "truncated": false}))),
        Route::new(Method::PUT, FILE, "write_file", write)
            .about("Write a file, and make its folders")
            .may_take(Content::text(BYTES, "a,b\n"))
            .gives(200, Content::json::<File>(file))
            .refuses(&[409, 429]),
        Route::new(Method::GET, FILE, "read_file", read)
            .about("Read a file")
            .refuses(&[409, 413, 429])
            .gives(200, Content::text(BYTES, "a,b\n")),
        Route::new(Method::DELETE, FILE, "delete_file", delete)
            .about("Delete a file")
            .refuses(&[409, 429])
            .gives(200, Done::example("the file was deleted")),
    ]
}

async fn list(requester: Requester, Target { id, .. }: Target) -> Result<Response> {
    let call = requester.api.start(ListFiles { id, folder: None });
    let (listed, output) = call.capture(requester.owner()).await?;
    let files = output.files.into_iter().map(File::from).collect();
    stream::json(requester.owner(), FileList { files, truncated: !listed.complete }).await
}

async fn write(
    requester: Requester,
    Target { id, path, .. }: Target,
    body: Body,
) -> Result<Json<File>> {
    let request = WriteFile { id, path: path.clone(), size: body.size_hint().exact() };
    let written = upload(&requester, request, body).await?;
    Ok(Json(CapturedFile { path: path.into(), size: written.size, data: None }.into()))
}

async fn read(requester: Requester, Target { id, path, .. }: Target) -> Result<Response> {
    download(&requester, ReadFile { id, path }).await
}

async fn delete(requester: Requester, Target { id, path, .. }: Target) -> Result<Json<Done>> {
    requester.api.ask(DeleteFile { id, path }).await?;
    Ok(Json(Done { message: "the file was deleted".into() }))
}
