//! The HTTP proxy on the way to a 1C base: the one that the setting names, or else the environment's.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper_util::client::proxy::matcher::Matcher;
use percent_encoding::percent_decode_str;
use url::Url;

const SETTING: &str = "PRITOK_PROXY";

#[derive(Clone)]
pub struct Proxy {
    /// Without a login.
    pub url: Url,
    /// User and password.
    pub login: Option<(String, String)>,
    /// The variable that names it.
    source: String,
}

impl Proxy {
    /// Whether it was chosen for Pritok, and not for every program of the machine.
    pub fn is_explicit(&self) -> bool {
        self.source == SETTING
    }

    /// No error repeats the text, which may hold a password.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        const FORM: &str =
            "write none, or http://user:password@host:3128 with @ : / # ? in the password percent-encoded";
        let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        let mut url = Url::parse(&text).map_err(|error| format!("{error}; {FORM}"))?;
        let is_bare = url.path() == "/" && url.query().is_none() && url.fragment().is_none();
        if !matches!(url.scheme(), "http" | "https") || !is_bare {
            return Err(format!("not the address of an HTTP proxy; {FORM}"));
        }
        let login = take_login(&mut url);
        Ok(Self { url, login, source: SETTING.to_owned() })
    }

    pub(super) fn from_environment(root: &Url) -> Option<Self> {
        let found = Matcher::from_env().intercept(&root.origin().ascii_serialization().parse().ok()?)?;
        let login = found.basic_auth().and_then(|header| {
            let pair = BASE64_STANDARD.decode(header.as_bytes().strip_prefix(b"Basic ")?).ok()?;
            let pair = String::from_utf8_lossy(&pair);
            pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
        });
        let own = format!("{}_proxy", root.scheme());
        let variables = [&own.to_uppercase(), &own, "ALL_PROXY", "all_proxy"];
        let source =
            variables.into_iter().find(|name| std::env::var(name).is_ok_and(|text| !text.is_empty()));
        let mut url = Url::parse(&found.uri().to_string()).ok()?;
        take_login(&mut url);
        Some(Self { url, login, source: source.unwrap_or("the environment").to_owned() })
    }
}

/// Removes the user and the password from an HTTP address, and returns them.
pub(super) fn take_login(url: &mut Url) -> Option<(String, String)> {
    let (user, password) = (decode(url.username()), decode(url.password().unwrap_or_default()));
    // Neither can fail on an address with a host.
    let _ = (url.set_username(""), url.set_password(None));
    (!user.is_empty()).then_some((user, password))
}

/// A percent-encoded part of a URL.
pub(super) fn decode(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}

/// Holds no secret.
impl fmt::Display for Proxy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the proxy {} (from {})", self.url.as_str().trim_end_matches('/'), self.source)
    }
}
