//! The status page: one document with its style and script inside, and no data.

use std::sync::LazyLock;

use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha2::{Digest, Sha256};

const STYLE: &str = include_str!("page/page.css");
const SCRIPT: &str = concat!(
    include_str!("page/words.js"),
    include_str!("page/elements.js"),
    include_str!("page/chart.js"),
    include_str!("page/sections.js"),
    include_str!("page/main.js")
);

/// The document, and the policy under which nothing but its own style and script can run.
static PAGE: LazyLock<(String, String)> = LazyLock::new(|| {
    // A browser hashes the text with its line ends made plain, whatever a checkout did to them.
    let [style, script] = [STYLE, SCRIPT].map(|text| text.replace("\r\n", "\n"));
    let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        hash(&style),
        hash(&script)
    );
    (include_str!("page/page.html").replace("/*style*/", &style).replace("/*script*/", &script), policy)
});

pub fn respond(status: StatusCode) -> Response {
    let (document, policy) = &*PAGE;
    (status, [(header::CONTENT_SECURITY_POLICY, policy.as_str())], Html(document.as_str())).into_response()
}
