//! The settings of the HTTP server.

use std::net::{Ipv4Addr, SocketAddr};

use super::keys;
use super::section::Section;
use crate::error::Result;

#[derive(Clone)]
pub struct ServerSettings {
    /// `None` leaves the server off.
    pub listen: Option<SocketAddr>,
    /// Without one nothing can be changed over HTTP.
    pub token: Option<String>,
}

impl ServerSettings {
    pub(super) fn read(section: &Section) -> Result<Self> {
        Ok(Self { listen: section.parse("listen", address)?, token: section.parse(keys::TOKEN, token)? })
    }

    pub fn is_exposed(&self) -> bool {
        self.listen.is_some_and(|address| !address.ip().to_canonical().is_loopback())
    }
}

/// A port alone stays on this machine; `:port` is every interface, as elsewhere.
fn address(text: &str) -> Result<SocketAddr, String> {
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
            "{text:?} is no address to listen on: write 127.0.0.1:8080, or 0.0.0.0:8080 for every interface"
        )
    })
}

fn token(text: &str) -> Result<String, &'static str> {
    match text.chars().all(|letter| letter.is_ascii_graphic()) {
        true => Ok(text.to_owned()),
        false => Err("a token travels in an HTTP header: use Latin letters, digits and punctuation"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_taken_as_people_type_it() {
        for (typed, meant) in [
            ("8080", Some("127.0.0.1:8080")),
            ("http://localhost:8080/", Some("127.0.0.1:8080")),
            (":8080", Some("0.0.0.0:8080")),
            ("[::1]:80", Some("[::1]:80")),
            ("0.0.0.0", None),
            ("server:8080", None),
            ("80800", None),
        ] {
            assert_eq!(address(typed).ok().map(|address| address.to_string()).as_deref(), meant, "{typed}");
        }
    }
}
