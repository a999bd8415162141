//! Puts secrets into a request's headers, in the place of their placeholders.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine as _};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::masking::Mask;
use crate::config::SecretGrant;

const RESERVED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// These choose the site and frame the message, so they hold no credential.
const NEVER: [HeaderName; 4] =
    [header::HOST, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::TRAILER];
/// Bounds what a sandbox can have the daemon hold and search for.
const MOST_SUBSTITUTIONS: usize = 16;

pub(super) struct Substituted {
    /// Whether the request now has a secret.
    pub(super) has_secret: bool,
    /// For its response.
    pub(super) mask: Mask,
}

/// A header's value as text. Basic credentials, as git and `curl --user` send, are decoded.
struct Decoded {
    text: String,
    is_basic: bool,
}

/// `grants` are those whose hosts the request goes to.
pub(super) fn substitute(headers: &mut HeaderMap, grants: &[&SecretGrant]) -> Result<Substituted> {
    let (mut forms, mut count) = (Vec::new(), 0);
    for grant in grants {
        let secret = grant.value();
        for (name, value) in headers.iter_mut() {
            let Some(mut decoded) = holding(name, value, grant) else { continue };
            count += 1;
            anyhow::ensure!(
                count <= MOST_SUBSTITUTIONS,
                "over {MOST_SUBSTITUTIONS} headers have a placeholder"
            );
            // The log has the cause, which names the host's files.
            let secret =
                secret.as_ref().inspect_err(|why| tracing::error!(secret = grant.name, "{why:#}"));
            let secret =
                secret.ok().with_context(|| format!("the secret {} cannot be read", grant.name))?;
            decoded.text = decoded.text.replacen(&grant.placeholder, secret.expose(), 1);
            if decoded.is_basic {
                decoded.text = format!("Basic {}", BASE64_STANDARD.encode(decoded.text));
            }
            *value = decoded.text.try_into()?;
            value.set_sensitive(true);
        }
        forms.extend(secret.iter().flat_map(|secret| forms_of(secret.expose())));
    }
    forms.sort();
    forms.dedup();
    Ok(Substituted { has_secret: count > 0, mask: Mask::new(&forms) })
}

pub(super) fn has_placeholder(headers: &HeaderMap, grant: &SecretGrant) -> bool {
    headers.iter().any(|(name, value)| holding(name, value, grant).is_some())
}

/// The header's text, if it has the placeholder and may have the secret.
fn holding(name: &HeaderName, value: &HeaderValue, grant: &SecretGrant) -> Option<Decoded> {
    if NEVER.contains(name) || grant.headers.as_ref().is_some_and(|listed| !listed.contains(name)) {
        return None;
    }
    let text = str::from_utf8(value.as_bytes()).ok()?;
    let credentials = || {
        let (scheme, encoded) = text.split_once(' ')?;
        let is_basic = name == header::AUTHORIZATION && scheme.eq_ignore_ascii_case("basic");
        String::from_utf8(BASE64_STANDARD.decode(is_basic.then(|| encoded.trim())?).ok()?).ok()
    };
    let decoded = match credentials() {
        Some(text) => Decoded { text, is_basic: true },
        None => Decoded { text: text.into(), is_basic: false },
    };
    decoded.text.contains(&grant.placeholder).then_some(decoded)
}

/// The ways in which a server is likely to repeat a value.
fn forms_of(secret: &str) -> impl Iterator<Item = String> {
    let quoted = serde_json::Value::from(secret).to_string();
    let in_json = quoted[1..quoted.len() - 1].to_owned();
    let in_url = utf8_percent_encode(secret, RESERVED_IN_URLS).to_string();
    // Base64 has three ways, by where the value starts. A digit at either end has other bytes' bits too.
    let in_base64 = [0, 1, 2].map(|offset: usize| {
        let encoded = BASE64_STANDARD_NO_PAD.encode(" ".repeat(offset) + secret);
        encoded[(offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6].to_owned()
    });
    [secret.to_owned(), in_json.replace('/', r"\/"), in_json, in_url].into_iter().chain(in_base64)
}
