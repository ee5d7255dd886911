//! What the HTTP requests of plugins, downloads and outputs share: whom they trust, how they read, and why they fail.

use std::error::Error as _;
use std::io;
use std::path::Path;

use url::Url;

use crate::error::{Error, Result, with_causes};
use crate::sources::tls;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Refused,
    Timeout,
    Certificate,
    Other,
}

/// The certificates of `ca_file`, in DER. A process that runs only handlers may have the setting and not the file.
pub fn authorities(ca_file: Option<&Path>) -> Vec<Vec<u8>> {
    let read = |path: &Path| {
        let warn =
            |reason: &String| tracing::warn!("going on without PRITOK_CA_FILE, {}: {reason}", path.display());
        tls::read_authorities(path).inspect_err(warn).ok()
    };
    ca_file.and_then(read).into_iter().flatten().filter_map(|certificate| certificate.to_der().ok()).collect()
}

pub fn build(builder: reqwest::ClientBuilder, ca_file: Option<&Path>) -> Result<reqwest::Client> {
    let authorities = authorities(ca_file);
    let certificates = authorities.iter().map(|der| reqwest::Certificate::from_der(der));
    let client =
        certificates.collect::<Result<Vec<_>, _>>().and_then(|all| builder.tls_certs_merge(all).build());
    client.map_err(|error| Error::refused(format!("cannot start an HTTP client: {}", with_causes(&error))))
}

pub fn http_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// `None` as soon as it has more than `limit` bytes.
pub async fn read_body(reply: &mut reqwest::Response, limit: usize) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(chunk) = reply.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body))
}

/// Without the path and login, which may be secret.
pub fn host_and_port(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", url.host_str().unwrap_or_default())
}

pub fn explain(host: &str, error: reqwest::Error) -> (Cause, String) {
    let error = error.without_url();
    let causes = || std::iter::successors(error.source(), |cause| (*cause).source());
    let is_refused = causes()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::ConnectionRefused);
    let detail = causes().last().map_or_else(|| error.to_string(), ToString::to_string);
    if is_refused {
        (
            Cause::Refused,
            format!("{host} refused the connection: check the address, and that the server runs"),
        )
    } else if error.is_timeout() {
        (Cause::Timeout, timed_out(host))
    } else if error.is_connect() && detail.contains("certificate") {
        let advice = "If a private CA signed it, set `ca_file` to the PEM file of that CA";
        (Cause::Certificate, format!("the certificate of {host} is not trusted ({detail}). {advice}"))
    } else {
        (Cause::Other, format!("the request to {host} failed: {}", with_causes(&error)))
    }
}

pub fn timed_out(host: &str) -> String {
    format!("timeout: {host} did not answer in time")
}
