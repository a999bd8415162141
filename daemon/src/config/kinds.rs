//! The kinds of value that a setting can have: how each is parsed, checked and shown.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use emberd_proto::units::{GIB, KIB, MIB, Size};
use tracing::level_filters::LevelFilter;

use super::{CgroupChoice, LogFormat, Machine, Reuse, RuntimeChoice, Secret};

const TIB: u64 = 1024 * GIB;
const YEAR_MS: u64 = 365 * 24 * 3600 * 1000;

/// A value to parse, and where it stood.
pub(super) struct Input<'a> {
    pub(super) text: &'a str,
    /// False for a TOML number, boolean or list.
    pub(super) is_quoted: bool,
    /// The folder that a relative path starts from.
    pub(super) base: &'a Path,
    pub(super) machine: &'a Machine,
}

pub(super) struct Kind<T> {
    /// The error says what was expected.
    pub(super) parse: fn(&Input) -> Result<T, String>,
    pub(super) show: fn(&T) -> String,
    /// A secret is left out of messages, and an empty one counts as unset.
    pub(super) is_secret: bool,
}

pub(super) const fn kind<T>(
    parse: fn(&Input) -> Result<T, String>,
    show: fn(&T) -> String,
) -> Kind<T> {
    Kind { parse, show, is_secret: false }
}

pub(super) const SECONDS: Kind<Duration> = kind(|input| seconds(input.text, 1), show_seconds);
pub(super) const DELAY: Kind<Duration> = kind(|input| seconds(input.text, 0), show_seconds);
pub(super) const MEMORY: Kind<u64> =
    kind(|input| size(input.text, Some(MIB), 16 * MIB..=16 * TIB), show_size);
pub(super) const DISK: Kind<u64> =
    kind(|input| size(input.text, None, 64 * KIB..=16 * TIB), show_size);
pub(super) const OUTPUT: Kind<u64> = kind(|input| size(input.text, None, 16..=GIB), show_size);
pub(super) const CPUS: Kind<u32> = kind(millicpus, |value| (f64::from(*value) / 1e3).to_string());
/// The top of the range is the kernel's.
pub(super) const PROCESSES: Kind<u32> = count::<_, 1, 4_194_304>();
pub(super) const PATH: Kind<PathBuf> = kind(path, |path| path.display().to_string());
pub(super) const PROGRAM: Kind<PathBuf> = kind(program, PATH.show);
pub(super) const ADDRESS: Kind<IpAddr> = kind(address, IpAddr::to_string);
pub(super) const URL: Kind<String> = Kind { is_secret: true, ..kind(url, String::clone) };
pub(super) const KEY: Kind<Secret> =
    Kind { is_secret: true, ..kind(key, |key| format!("{key:?}")) };
pub(super) const IMAGE: Kind<String> = kind(image, String::clone);
pub(super) const USER: Kind<String> = kind(user, String::clone);
pub(super) const GROUP: Kind<String> = kind(|input| name(input, "_-.@", 256), String::clone);
pub(super) const PROFILE: Kind<String> = kind(|input| name(input, "_-", 32), String::clone);
pub(super) const INSTALLABLE: Kind<Option<String>> =
    kind(installable, |it| it.clone().unwrap_or_default());
pub(super) const OCI_RUNTIME: Kind<Option<String>> =
    kind(|input| name(input, "_-.", 64).map(Some), |it| it.clone().unwrap_or_default());
pub(super) const PROFILES: Kind<Vec<String>> = kind(profiles, |names| names.join(", "));
pub(super) const MODULES: Kind<Vec<String>> = kind(modules, |modules| modules.join(", "));

pub(super) const fn count<T: TryFrom<u64> + ToString, const MIN: u64, const MAX: u64>() -> Kind<T> {
    let parse = |input: &Input| {
        let count = whole_number(input.text).filter(|count| (MIN..=MAX).contains(count));
        let count = count.and_then(|count| T::try_from(count).ok());
        count.ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
    };
    kind(parse, T::to_string)
}

/// Programs that write settings often spell 128 as `128.0`.
pub fn whole_number(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    // In much of the world `1.000` is a thousand.
    let is_whole = fraction.bytes().all(|digit| digit == b'0') && fraction.len() != 3;
    whole.parse().ok().filter(|_| is_whole)
}

/// A value that is one of a few words.
pub(super) trait Choice: Copy + PartialEq + 'static {
    /// A value is shown as the first word that it has.
    const WORDS: &[(&str, Self)];
}

pub(super) fn choice<T: Choice>() -> Kind<T> {
    let parse = |input: &Input| {
        let found = T::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(input.text));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let words: Vec<_> = T::WORDS.iter().map(|(word, _)| *word).collect();
            format!("expected one of {}", words.join(", "))
        })
    };
    kind(parse, |chosen| {
        let found = T::WORDS.iter().find(|(_, value)| value == chosen);
        found.expect("every value has a word").0.into()
    })
}

impl Choice for RuntimeChoice {
    const WORDS: &[(&str, Self)] = &[
        ("auto", Self::Auto),
        ("docker", Self::Docker),
        ("podman", Self::Podman),
        ("embedded", Self::Embedded),
    ];
}

impl Choice for CgroupChoice {
    const WORDS: &[(&str, Self)] =
        &[("auto", Self::Auto), ("required", Self::Required), ("off", Self::Off)];
}

impl Choice for Option<Reuse> {
    const WORDS: &[(&str, Self)] = &[
        ("auto", None),
        ("recycle", Some(Reuse::Recycle)),
        ("never", Some(Reuse::Never)),
        ("share", Some(Reuse::Share)),
    ];
}

impl Choice for Option<bool> {
    const WORDS: &[(&str, Self)] = &[
        ("auto", None),
        ("true", Some(true)),
        ("false", Some(false)),
        ("1", Some(true)),
        ("0", Some(false)),
    ];
}

impl Choice for LogFormat {
    const WORDS: &[(&str, Self)] = &[("text", Self::Text), ("json", Self::Json)];
}

impl Choice for LevelFilter {
    const WORDS: &[(&str, Self)] = &[
        ("trace", Self::TRACE),
        ("debug", Self::DEBUG),
        ("info", Self::INFO),
        ("warn", Self::WARN),
        ("error", Self::ERROR),
        ("off", Self::OFF),
        // Python's names.
        ("notset", Self::TRACE),
        ("warning", Self::WARN),
        ("critical", Self::ERROR),
        ("fatal", Self::ERROR),
    ];
}

/// `text` times `unit`, to the nearest whole number, where that is in `range`.
#[expect(
    clippy::cast_precision_loss,
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "every range is exact in an f64, and the cast saturates"
)]
fn scaled(text: &str, unit: u64, range: &RangeInclusive<u64>) -> Option<u64> {
    let number = text.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some((number * unit as f64).round() as u64).filter(|value| range.contains(value))
}

fn seconds(text: &str, least_ms: u64) -> Result<Duration, String> {
    let ms = scaled(text.strip_suffix('s').unwrap_or(text), 1000, &(least_ms..=YEAR_MS));
    ms.map(Duration::from_millis).ok_or_else(|| {
        let least = show_seconds(&Duration::from_millis(least_ms));
        format!("expected a number of seconds, from {least} to a year")
    })
}

fn show_seconds(duration: &Duration) -> String {
    // One division gives the nearest f64, which prints as it was typed; `as_secs_f64` may not.
    format!("{} s", duration.div_duration_f64(Duration::from_secs(1)))
}

fn size(text: &str, bare_unit: Option<u64>, range: RangeInclusive<u64>) -> Result<u64, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[number.len()..].to_lowercase().as_str() {
        "" => bare_unit,
        "b" | "bytes" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(KIB),
        "m" | "mb" | "mi" | "mib" => Some(MIB),
        "g" | "gb" | "gi" | "gib" => Some(GIB),
        _ => None,
    };
    unit.and_then(|unit| scaled(number, unit, &range)).ok_or_else(|| {
        let (least, most) = (Size(*range.start()), Size(*range.end()));
        format!("expected a size with its unit (b, k, m or g), from {least} to {most}")
    })
}

/// Reads a size back from the way in which a setting shows it.
pub fn parse_size(text: &str) -> Option<u64> {
    size(text, None, 0..=16 * TIB).ok()
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "the signature of `Kind::show`")]
fn show_size(bytes: &u64) -> String {
    Size(*bytes).to_string()
}

/// The kernel takes no quota under a hundredth of its usual period.
fn millicpus(input: &Input) -> Result<u32, String> {
    let value = scaled(input.text, 1000, &(10..=4_096_000)).and_then(|value| value.try_into().ok());
    value.ok_or_else(|| "expected a number of processors, from 0.01 to 4096".into())
}

/// The input, where it is text on one line.
fn text<'a>(input: &Input<'a>) -> Result<&'a str, String> {
    if !input.is_quoted {
        Err("expected text in quotes".into())
    } else if input.text.is_empty() {
        Err("it is empty".into())
    } else if input.text.contains(char::is_control) {
        Err("it holds a control character".into())
    } else {
        Ok(input.text)
    }
}

fn path(input: &Input) -> Result<PathBuf, String> {
    Ok(input.machine.path(input.base, text(input)?))
}

fn program(input: &Input) -> Result<PathBuf, String> {
    if input.text.contains('/') { path(input) } else { Ok(input.machine.program(text(input)?)) }
}

fn installable(input: &Input) -> Result<Option<String>, String> {
    let text = text(input)?;
    let is_path = text.starts_with(['.', '~']);
    Ok(Some(if is_path { path(input)?.display().to_string() } else { text.into() }))
}

fn address(input: &Input) -> Result<IpAddr, String> {
    if input.text.eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let address = input.text.trim_start_matches('[').trim_end_matches(']').parse();
    address.map_err(|_| "expected an IP address, such as 127.0.0.1 or 0.0.0.0, or localhost".into())
}

fn url(input: &Input) -> Result<String, String> {
    let url = text(input)?.trim_end_matches('/');
    match url.split_once("://") {
        Some((_, rest)) if rest.contains('@') => {
            Err("put the key in `api_key`, not in the URL".into())
        }
        Some(("http" | "https", rest)) if !rest.contains([' ', '?', '#']) => Ok(url.into()),
        _ => Err("expected a URL such as http://127.0.0.1:16010".into()),
    }
}

fn key(input: &Input) -> Result<Secret, String> {
    let key = Some(text(input)?).filter(|key| key.is_ascii());
    key.map(|key| Secret(key.into()))
        .ok_or_else(|| "a key goes in a header, so it must be ASCII".into())
}

fn image(input: &Input) -> Result<String, String> {
    name(input, "_-./:@", 512)
}

fn user(input: &Input) -> Result<String, String> {
    let user = name(input, "_-.", 32)?;
    if user == "root" || user.starts_with(|c: char| c.is_ascii_digit()) {
        return Err("expected the name of an ordinary user, not root or a number".into());
    }
    Ok(user)
}

fn name(input: &Input, punctuation: &str, longest: usize) -> Result<String, String> {
    let name = text(input)?;
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    (starts_well && is_plain && name.len() <= longest).then(|| name.into()).ok_or_else(|| {
        format!("expected a name of at most {longest} letters and digits, with any of `{punctuation}` inside")
    })
}

fn profiles(input: &Input) -> Result<Vec<String>, String> {
    let profile =
        |text: &str| (PROFILE.parse)(&Input { text: text.trim(), is_quoted: true, ..*input });
    input.text.split(',').map(profile).collect()
}

fn modules(input: &Input) -> Result<Vec<String>, String> {
    let is_identifier = |part: &str| {
        part.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && part.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let module = |name: &str| {
        let is_module = name.split('.').all(is_identifier) && !matches!(name, "true" | "false");
        is_module
            .then(|| name.into())
            .ok_or_else(|| format!("{name:?} is not a name that `import` takes"))
    };
    input.text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(module).collect()
}
