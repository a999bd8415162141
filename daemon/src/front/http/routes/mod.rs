//! The routes. Each module has its handlers, their JSON, and their rows of the table.

mod batch;
mod execute;
mod files;
pub(super) mod frames;
mod run_code;
mod runs;
mod sessions;
mod status;
mod upload;

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use emberd_proto::session::{SessionReply, SessionRequest};
use emberd_proto::{Failure, Output};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::error::{ApiError, Result};
use super::table::Route;
use crate::service::{Call, Caller, Service};

/// Every route, in the order of the manual.
pub(super) fn all() -> Vec<Route> {
    let groups = [
        runs::routes(),
        batch::routes(),
        execute::routes(),
        sessions::routes(),
        files::routes(),
        upload::routes(),
        run_code::routes(),
        frames::routes(),
        status::routes(),
    ];
    groups.into_iter().flatten().collect()
}

/// The service, and who is asking it.
struct Asker {
    service: Arc<Service>,
    caller: Caller,
}

impl FromRequestParts<Arc<Service>> for Asker {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Service>) -> Result<Self> {
        let caller = parts.extensions.remove();
        let caller = caller.ok_or_else(|| Failure::internal("an open route needs a caller"))?;
        Ok(Self { service: service.clone(), caller })
    }
}

impl Asker {
    async fn ask(self, request: SessionRequest) -> Result<(SessionReply, Output)> {
        Ok(self.start(request).collect().await?)
    }

    fn start(self, request: SessionRequest) -> Call<SessionReply> {
        self.start_with(request, stream::empty().boxed())
    }

    fn start_with(
        self,
        request: SessionRequest,
        input: BoxStream<'static, Vec<u8>>,
    ) -> Call<SessionReply> {
        let Self { service, caller } = self;
        Call::streaming(input, |exchange| async move {
            service.session(&caller, request, exchange).await
        })
    }
}
