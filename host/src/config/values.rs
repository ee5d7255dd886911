//! The parsers of settings. They accept values in the forms that people type them.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{RangeFrom, RangeInclusive};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value as Json};
use tracing::Level;
use url::Url;
use uuid::Uuid;

use super::postgres_url::PostgresUrl;
use super::proxy::{Proxy, decode, take_login};
use crate::model::{CLASSES, Exclusion, MAX_NAME_BYTES, NameList, ReferenceRule};

type Parsed<T> = Result<T, String>;

const ODATA_ROOT: &str = "/odata/standard.odata";
/// A longer time is a mistake, and arithmetic on it could overflow.
const MAX_SECONDS: f64 = 366.0 * 86_400.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Loop,
    Once,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

pub struct OdataAddress {
    /// Without a login or a trailing slash.
    pub root: Url,
    /// The user and password that the address held.
    pub login: Option<(String, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputKind {
    ClickHouse,
    Kafka,
}

#[derive(Clone, PartialEq, Eq)]
pub struct HttpAddress {
    /// Without the login.
    pub url: Url,
    pub login: Option<(String, String)>,
}

pub fn parsed<T: FromStr<Err: Display>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

pub fn number<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Parsed<T> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("{text:?} is not a whole number from {} to {}", range.start(), range.end()))
}

pub fn seconds(text: &str, RangeFrom { start }: RangeFrom<f64>) -> Parsed<Duration> {
    match text.parse() {
        Ok(seconds) if (start..=MAX_SECONDS).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("{text:?} is not a number of seconds from {start} to a year, such as 60 or 1.5")),
    }
}

/// One of the values, by any of its words, which are separated by spaces. Case does not matter.
pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found =
        choices.iter().find(|(words, _)| words.split(' ').any(|word| word.eq_ignore_ascii_case(text)));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<_> = choices.iter().flat_map(|(words, _)| words.split(' ')).collect();
        format!("{text:?} is not one of: {}", words.join(", "))
    })
}

pub fn switch(text: &str) -> Parsed<bool> {
    choice(text, &[("true yes on 1", true), ("false no off 0", false)])
}

pub fn mode(text: &str) -> Parsed<Mode> {
    choice(text, &[("loop", Mode::Loop), ("once", Mode::Once)])
}

pub fn log_format(text: &str) -> Parsed<LogFormat> {
    choice(text, &[("text", LogFormat::Text), ("json", LogFormat::Json)])
}

pub fn output_kind(text: &str) -> Parsed<OutputKind> {
    choice(text, &[("clickhouse", OutputKind::ClickHouse), ("kafka", OutputKind::Kafka)])
}

/// The login ends at the last `@`, so a password from a variable needs no encoding, except for its `%`.
pub fn http_address(text: &str) -> Parsed<HttpAddress> {
    let form =
        || "not an HTTP address; write http://user:password@host:8123, or the same with https".to_owned();
    let (scheme, rest) = text.split_once("://").ok_or_else(form)?;
    let (login, host) = rest.rsplit_once('@').unzip();
    let url = Url::parse(&format!("{scheme}://{}", host.unwrap_or(rest))).ok();
    let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
    Ok(HttpAddress {
        url: url.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(form)?,
        login: login.map(|(user, password)| (decode(user), decode(password))),
    })
}

pub fn topic_prefix(text: &str) -> Parsed<String> {
    let prefix = text.trim_end_matches('.');
    if !(1..=100).contains(&prefix.len()) || !prefix.chars().all(is_topic_letter) {
        return Err(format!(
            "{text:?} cannot begin a topic's name: use up to 100 Latin letters, digits, ., _ and -"
        ));
    }
    Ok(prefix.to_owned())
}

pub fn is_topic_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

/// TOML reads a name with dots and without quotes as nested tables.
pub fn client_properties(value: &Json) -> Parsed<Vec<(String, String)>> {
    let mut properties = Vec::new();
    for (name, value) in value.as_object().ok_or("write `properties` as [output.properties]")? {
        match value {
            Json::Object(_) => properties.extend(
                client_properties(value)?.into_iter().map(|(rest, text)| (format!("{name}.{rest}"), text)),
            ),
            Json::Array(_) => return Err(format!("{name} must be a single value")),
            Json::String(text) => properties.push((name.clone(), text.clone())),
            other => properties.push((name.clone(), other.to_string())),
        }
    }
    Ok(properties)
}

/// Python's names of levels work too.
pub fn log_level(text: &str) -> Parsed<Level> {
    let levels = [
        ("TRACE", Level::TRACE),
        ("DEBUG NOTSET", Level::DEBUG),
        ("INFO", Level::INFO),
        ("WARNING WARN", Level::WARN),
        ("ERROR CRITICAL FATAL", Level::ERROR),
    ];
    choice(text, &levels)
}

/// libpq's variables come from the process, where the driver reads them too.
pub fn postgres_url(text: &str) -> Parsed<Arc<PostgresUrl>> {
    PostgresUrl::parse(text, &|name| std::env::var(name).ok()).map(Arc::new)
}

pub fn proxy(text: &str) -> Parsed<Option<Proxy>> {
    if text.eq_ignore_ascii_case("none") { Ok(None) } else { Proxy::parse(text).map(Some) }
}

/// Also accepts the address of the base itself, as a browser shows it, or of its `$metadata`.
pub fn odata_url(text: &str) -> Parsed<OdataAddress> {
    const FORM: &str = "write http://host/base/odata/standard.odata";
    let mut root = Url::parse(text).map_err(|error| format!("{error}; {FORM}"))?;
    if root.fragment().is_some_and(|link| link.starts_with("e1cib/")) {
        root.set_fragment(None);
    }
    if !matches!(root.scheme(), "http" | "https") || root.fragment().is_some() || root.path().contains('@') {
        return Err(format!("not a plain HTTP address; {FORM}"));
    }
    let login = take_login(&mut root);

    let path = root.path().trim_end_matches('/');
    let path = match path.to_ascii_lowercase().find(ODATA_ROOT) {
        Some(at) => path[..at + ODATA_ROOT.len()].to_owned(),
        None => format!("{}{ODATA_ROOT}", path.strip_suffix("/odata").unwrap_or(without_language(path))),
    };
    root.set_path(&path);
    root.set_query(None);
    Ok(OdataAddress { root, login })
}

/// 1C's web client puts its language after the base's name.
fn without_language(path: &str) -> &str {
    let mut bases =
        ["/ru", "/ru_RU", "/en", "/en_US"].into_iter().filter_map(|language| path.strip_suffix(language));
    bases.find(|base| !base.is_empty()).unwrap_or(path)
}

pub fn plan_name(text: &str) -> Parsed<String> {
    let prefixes = ["ExchangePlan_", "ExchangePlan.", "ПланОбмена."];
    let name = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
    if name.is_empty() || !name.chars().all(|letter| letter.is_alphanumeric() || letter == '_') {
        return Err(format!("{text:?} is not a plan's name: write it as in the Designer, such as ДляODATA"));
    }
    Ok(name.to_owned())
}

/// A GUID in any case, with or without braces or OData's `guid'…'`. Other text is kept as it is: the error for a
/// wrong node lists the nodes, which needs a request to 1C.
pub fn node(text: &str) -> Parsed<String> {
    let bare = text.strip_prefix("guid'").and_then(|rest| rest.strip_suffix('\''));
    Ok(Uuid::try_parse(bare.unwrap_or(text)).map_or_else(|_| text.to_owned(), |guid| guid.to_string()))
}

pub fn excluded_objects(text: &str) -> Parsed<Vec<Exclusion>> {
    names(text).map(|name| Exclusion::parse(Exclusion::OBJECTS, name)).collect()
}

pub fn excluded_fields(text: &str) -> Parsed<Vec<Exclusion>> {
    names(text).map(|name| Exclusion::parse(Exclusion::FIELDS, name)).collect()
}

pub fn name_list(text: &str) -> Parsed<NameList> {
    // SQL Server's `[dbo].[Orders]` is one name.
    Ok(NameList::new(names(&text.replace("].[", "."))))
}

pub fn reference_rules(text: &str) -> Parsed<Vec<ReferenceRule>> {
    let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    names(&text).map(ReferenceRule::parse).collect()
}

/// In small Latin letters, as PostgreSQL reads a name without quotes.
pub fn views_prefix(text: &str) -> Parsed<String> {
    let longest_class = CLASSES.iter().map(|(_, russian, _)| russian.len()).max().unwrap_or(0);
    let (prefix, room) = (text.to_ascii_lowercase(), MAX_NAME_BYTES - longest_class);
    let is_name = prefix.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
        && !prefix.starts_with(|letter: char| letter.is_ascii_digit());
    if !is_name || prefix.len() > room || prefix.starts_with("pg_") {
        return Err(format!(
            "{text:?} cannot begin a schema's name: use up to {room} Latin or {} Russian letters, digits and _, such as erp_",
            room / 2
        ));
    }
    Ok(prefix)
}

/// No name has a space, a quote or a bracket, so a variable may also hold a list as TOML writes it.
fn names(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |letter: char| letter.is_whitespace() || ",;[]\"'«»“”".contains(letter);
    text.split(is_separator).filter(|name| !name.is_empty())
}

pub fn schema_name(text: &str) -> Parsed<String> {
    if text.len() > MAX_NAME_BYTES || text.starts_with("pg_") || text.chars().any(char::is_control) {
        return Err(format!("use at most {MAX_NAME_BYTES} bytes for a schema, and no pg_ at the start"));
    }
    Ok(text.to_owned())
}

/// A port alone means this machine only. `:port` means every interface.
pub fn listen_address(text: &str) -> Parsed<SocketAddr> {
    let bare = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
    let on = |host: Ipv4Addr, port: &str| Some((host, port.parse().ok()?).into());
    let address = match bare.rsplit_once(':') {
        None => on(Ipv4Addr::LOCALHOST, bare),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        Some(("" | "*", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(_) => bare.parse().ok(),
    };
    address.ok_or_else(|| {
        format!(
            "{text:?} is not an address to listen on: write 127.0.0.1:8080, or 0.0.0.0:8080 for every interface"
        )
    })
}

pub fn token(text: &str) -> Parsed<String> {
    if !text.chars().all(|letter| letter.is_ascii_graphic()) {
        return Err("a token is sent in an HTTP header: use Latin letters, digits and punctuation".to_owned());
    }
    Ok(text.to_owned())
}

/// A plugin's file in the plugins folder, named with or without its extension.
pub fn file_name(text: &str) -> Parsed<String> {
    let stem = text.strip_suffix(".wasm").unwrap_or(text);
    if stem.is_empty() || stem.starts_with('.') || stem.contains(['/', '\\']) {
        return Err(format!("{text:?} is not the name of a file in the plugins folder, such as sql_mart"));
    }
    Ok(format!("{stem}.wasm"))
}

pub fn texts(value: &Json) -> Parsed<Vec<String>> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let texts: Option<_> = items.iter().map(|item| item.as_str().map(str::to_owned)).collect();
    texts.ok_or_else(|| "expected a list of texts in quotes".to_owned())
}

pub fn plugin_settings(value: &Json) -> Parsed<Map<String, Json>> {
    value.as_object().cloned().ok_or_else(|| "write `settings` as [handler.settings]".to_owned())
}

pub fn text_column(text: &str) -> Parsed<Json> {
    Ok(text.into())
}

pub fn switch_column(text: &str) -> Parsed<Json> {
    switch(text).map(Json::from)
}

pub fn list_column(value: &Json) -> Parsed<Json> {
    if value.is_array() { Ok(value.clone()) } else { Err("expected a list, such as [\"Id\"]".to_owned()) }
}
