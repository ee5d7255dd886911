use reqwest::{Client, Method};
use serde_json::Value;

use crate::{Pritok, Running, eventually};

pub const TOKEN: &str = "a-token-for-the-tests";

/// A client of a daemon's HTTP server.
#[derive(Clone)]
pub struct Api {
    /// On loopback, without a trailing slash.
    pub url: String,
    token: Option<String>,
}

/// Plain HTTP to loopback, whatever proxy the machine has.
pub(crate) fn client() -> Client {
    Client::builder().no_proxy().tls_certs_only([]).build().expect("an HTTP client")
}

impl Pritok {
    /// Starts a daemon that listens on a free loopback port, with [`TOKEN`].
    pub async fn serve(&self, arguments: &[&str]) -> (Running, Api) {
        let daemon =
            self.with("PRITOK_LISTEN", "127.0.0.1:0").with("PRITOK_API_TOKEN", TOKEN).start(arguments);
        let api = Api::of(&daemon).await.with_token(Some(TOKEN));
        (daemon, api)
    }
}

impl Api {
    /// Finds the port in the daemon's log.
    pub async fn of(daemon: &Running) -> Self {
        let port = |log: &str| {
            let (address, _) = log.split_once("the status page is at http://")?.1.split_once('/')?;
            Some(address.rsplit_once(':')?.1.to_owned())
        };
        let port = eventually(async || port(&daemon.log()).ok_or("the page's address".to_owned())).await;
        Self::at(&format!("http://127.0.0.1:{port}"))
    }

    pub fn at(url: &str) -> Self {
        Self { url: url.to_owned(), token: None }
    }

    pub fn with_token(&self, token: Option<&str>) -> Self {
        Self { token: token.map(str::to_owned), ..self.clone() }
    }

    pub async fn send(&self, method: Method, path: &str, body: &str) -> (u16, String) {
        let mut request = client().request(method, format!("{}{path}", self.url)).body(body.to_owned());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let answer = request.send().await.expect("an answer");
        (answer.status().as_u16(), answer.text().await.expect("a body"))
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        self.send(Method::GET, path, "").await
    }

    /// The path is below `/api/v1/`.
    pub async fn post(&self, path: &str) -> (u16, String) {
        self.send(Method::POST, &format!("/api/v1/{path}"), "").await
    }

    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.get("/api/v1/status").await.1).expect("JSON")
    }

    /// Waits until the status has `expected` at a JSON pointer, and gives that status.
    pub async fn wait_for(&self, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        eventually(async || match self.status().await {
            status if status.pointer(pointer) == Some(&expected) => Ok(status),
            status => Err(format!("{expected} at {pointer} of {status:#}")),
        })
        .await
    }

    /// The sum of the samples of a metric whose labels hold each of `labels`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let (_, text) = self.get("/metrics").await;
        let is_it = |line: &&str| {
            line.split(['{', ' ']).next() == Some(name) && labels.iter().all(|label| line.contains(label))
        };
        let samples =
            text.lines().filter(is_it).filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        samples
            .reduce(|sum, value| sum + value)
            .unwrap_or_else(|| panic!("no {name} with {labels:?} in:\n{text}"))
    }
}
