//! A key's sandboxes, filtered and a page at a time.

use std::time::SystemTime;

use axum::http::{HeaderValue, Uri};
use axum::response::Response;
use emberd_proto::api::{Failure, ListSessions, SessionInfo};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::description::{METADATA, TEMPLATE, describe, state};
use crate::front::http::compat::{label, query};
use crate::front::http::error::Result;
use crate::front::http::requester::Requester;
use crate::front::http::stream;

const MAX_PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filter {
    /// A query string of its own, whose keys and values are encoded once more.
    #[serde(default)]
    metadata: String,
    /// With commas between.
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Paging {
    order: Option<String>,
    limit: Option<usize>,
    /// The [`position`] of the last page's last entry.
    next_token: Option<String>,
}

pub(super) async fn list(requester: Requester, uri: Uri) -> Result<Response> {
    let filter: Filter = query(&uri)?;
    let earliest = filter.started_after.as_deref().map(str::parse::<jiff::Timestamp>).transpose();
    let earliest =
        earliest.map_err(|error| Failure::invalid(format!("in `startedAfter`: {error}")))?;
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata: Vec<_> = url::form_urlencoded::parse(filter.metadata.as_bytes())
        .map(|(key, value)| (format!("{METADATA}{}", decode(&key)), decode(&value)))
        .collect();
    let is_wanted = |session: &SessionInfo| {
        label(session, TEMPLATE)
            .is_some_and(|it| filter.template.as_ref().is_none_or(|wanted| wanted == it))
            && filter.state.as_ref().is_none_or(|all| all.split(',').any(|it| it == state(session)))
            && earliest.is_none_or(|earliest| session.created_at.try_into().ok() >= Some(earliest))
            && metadata.iter().all(|pair| session.labels.contains(pair))
    };

    let mut sessions = requester.api.ask(ListSessions::default()).await?.sessions;
    sessions.retain(is_wanted);
    let settings = requester.service.settings();
    let position = |it: &SessionInfo| position(it.created_at, &it.id);
    query::<Paging>(&uri)?
        .answer(&requester, sessions, position, |it| describe(it, &settings))
        .await
}

impl Paging {
    /// The page of `all` that is asked for, and the token of the next.
    pub(super) async fn answer<T>(
        self,
        requester: &Requester,
        mut all: Vec<T>,
        position: impl Fn(&T) -> String,
        describe: impl Fn(&T) -> Value,
    ) -> Result<Response> {
        all.sort_by_cached_key(&position);
        let is_ascending = self.order.as_deref() == Some("asc");
        if !is_ascending {
            all.reverse();
        }
        if let Some(last) = self.next_token {
            all.retain(|it| if is_ascending { position(it) > last } else { position(it) < last });
        }
        let (page, rest) =
            all.split_at(self.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE).min(all.len()));
        let token = page.last().filter(|_| !rest.is_empty()).map(position);
        let described: Vec<_> = page.iter().map(describe).collect();
        let mut response = stream::json(requester.owner(), described).await?;
        if let Some(token) = token {
            let token = HeaderValue::try_from(token).map_err(Failure::internal)?;
            response.headers_mut().insert("x-next-token", token);
        }
        Ok(response)
    }
}

/// Sorts by age, and still does when what it stands for has gone.
pub(super) fn position(created_at: SystemTime, id: &str) -> String {
    let since = created_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    format!("{:020}-{id}", since.as_nanos())
}
