//! A plugin's HTTP requests, through `wasi:http` or in one call: to the hosts that the operator listed, and to no others.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use reqwest::{Client, Method};
use tokio::sync::Semaphore;
use tracing::Level;
use url::Url;
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpHooks};

use super::bindings::http::{Error as Failure, ErrorKind as Cause, Header, Request, Response};
use super::output::GuestOutput;
use crate::config::AllowedHost;
use crate::handlers::client::{self, host_and_port};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
/// Each holds a socket and a body, and the daemon needs its own share of both.
const MAX_OPEN_REQUESTS: usize = 16;

type HttpFuture<T> = Box<dyn Future<Output = Result<T, Error>> + Send>;
type HttpReply = (http::Response<WasiBody>, HttpFuture<()>);

/// All plugins share it. It is built for the first request.
pub struct PluginClient {
    ca_file: Option<PathBuf>,
    client: OnceLock<Client>,
}

#[derive(Clone)]
pub struct HttpGate {
    client: Arc<PluginClient>,
    allowed: Arc<[AllowedHost]>,
    body_limit: usize,
    open: Arc<Semaphore>,
    output: GuestOutput,
    /// Of `wasi:http`, whose clients show little more than "network error".
    last_failure: Arc<Mutex<Option<String>>>,
}

fn other(message: impl ToString) -> Failure {
    Failure { kind: Cause::Other, message: message.to_string() }
}

fn failed(host: &str, error: reqwest::Error) -> Failure {
    let (cause, message) = client::explain(host, error);
    let kind = match cause {
        client::Cause::Refused => Cause::Refused,
        client::Cause::Timeout => Cause::Timeout,
        client::Cause::Certificate => Cause::Certificate,
        client::Cause::Other => Cause::Other,
    };
    Failure { kind, message }
}

impl PluginClient {
    pub fn new(ca_file: Option<PathBuf>) -> Arc<Self> {
        Arc::new(Self { ca_file, client: OnceLock::new() })
    }

    fn get(&self) -> Result<&Client, Failure> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        // A redirect could lead to a host that is not allowed.
        let builder = Client::builder().redirect(reqwest::redirect::Policy::none());
        let built = client::build(builder.connect_timeout(CONNECT_TIMEOUT), self.ca_file.as_deref())
            .map_err(other)?;
        Ok(self.client.get_or_init(|| built))
    }
}

impl HttpGate {
    pub fn new(
        client: &Arc<PluginClient>,
        allowed: &[AllowedHost],
        body_limit: usize,
        output: &GuestOutput,
    ) -> Self {
        Self {
            client: client.clone(),
            allowed: allowed.into(),
            body_limit,
            open: Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)),
            output: output.clone(),
            last_failure: Arc::default(),
        }
    }

    pub fn last_failure(&self) -> Option<String> {
        self.last_failure.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The URL that is checked is the same one that is then requested.
    fn check_url(&self, text: &str) -> Result<Url, Failure> {
        let url = client::http_url(text);
        let url = url.ok_or_else(|| other("the URL is not valid: it must start with http:// or https://"))?;
        if self.allowed.iter().any(|host| host.admits(&url)) {
            return Ok(url);
        }
        let host = host_and_port(&url);
        let message = format!("a request to {host} is not allowed: it is not in the handler's `allow_hosts`");
        self.output.log(Level::WARN, &message);
        Err(Failure { kind: Cause::NotAllowed, message })
    }

    fn too_large(&self, what: &str) -> Failure {
        other(format!("{what} is larger than {} MiB: use less, or raise `result_mib`", self.body_limit >> 20))
    }

    pub async fn send(&self, request: Request) -> Result<Response, Failure> {
        let url = self.check_url(&request.url)?;
        let host = host_and_port(&url);
        let method = Method::from_bytes(request.method.to_uppercase().as_bytes()).map_err(other)?;
        let timeout = request.timeout.map_or(Ok(READ_TIMEOUT), Duration::try_from_secs_f64);
        let timeout = timeout.map_err(|_| other("the timeout is not a valid number of seconds"))?;
        if request.body.len() > self.body_limit {
            return Err(self.too_large("the request"));
        }
        let mut builder = self.client.get()?.request(method, url).timeout(timeout).body(request.body);
        // The host writes these itself. With another `Host`, a request could reach another site of the same server.
        let is_own =
            |name: &str| ["host", "content-length", "transfer-encoding"].contains(&&*name.to_lowercase());
        for Header { name, value } in request.headers.into_iter().filter(|header| !is_own(&header.name)) {
            builder = builder.header(name, value);
        }
        let mut reply = builder.send().await.map_err(|error| failed(&host, error))?;
        let body =
            client::read_body(&mut reply, self.body_limit).await.map_err(|error| failed(&host, error))?;
        let body = body.ok_or_else(|| self.too_large(&format!("the answer of {host}")))?;
        let headers = reply.headers().iter().map(|(name, value)| Header {
            name: name.to_string(),
            value: String::from_utf8_lossy(value.as_bytes()).into_owned(),
        });
        Ok(Response { status: reply.status().as_u16(), headers: headers.collect(), body })
    }

    async fn send_wasi(
        &self,
        request: http::Request<WasiBody>,
        timeout: Duration,
    ) -> Result<HttpReply, Error> {
        let url = self.check_url(&request.uri().to_string()).map_err(|failure| self.to_wasi(failure))?;
        let (host, (mut head, body)) = (host_and_port(&url), request.into_parts());
        // A plugin that reads no reply before it has them all would wait here for ever.
        let Ok(Ok(permit)) = tokio::time::timeout(timeout, self.open.clone().acquire_owned()).await else {
            let message = format!("{MAX_OPEN_REQUESTS} requests are open: read or drop their replies first");
            return Err(self.to_wasi(other(message)));
        };
        let body = Limited::new(body, self.body_limit).collect().await;
        let body = body.map_err(|_| Error::HttpRequestBodySize(None))?;
        head.headers.remove(http::header::HOST);
        let client = self.client.get().map_err(|failure| self.to_wasi(failure))?;
        let sent = client.request(head.method, url).headers(head.headers).body(body.to_bytes()).send();
        let reply = tokio::time::timeout(timeout, sent).await.map_err(|_| self.timed_out(&host))?;
        let reply = http::Response::from(reply.map_err(|error| self.to_wasi(failed(&host, error)))?);
        let gate = self.clone();
        let reply = reply.map(|body| {
            let frames = futures_util::stream::unfold((body, gate, host, permit), async |mut open| {
                let (body, gate, host, _permit) = &mut open;
                let frame = match tokio::time::timeout(READ_TIMEOUT, body.frame()).await {
                    Ok(frame) => frame?.map_err(|error| gate.to_wasi(failed(host, error))),
                    Err(_) => Err(gate.timed_out(host)),
                };
                Some((frame, open))
            });
            http_body_util::StreamBody::new(futures_util::StreamExt::fuse(frames)).boxed_unsync()
        });
        Ok((reply, Box::new(async { Ok(()) })))
    }

    fn timed_out(&self, host: &str) -> Error {
        self.to_wasi(Failure { kind: Cause::Timeout, message: client::timed_out(host) })
    }

    fn to_wasi(&self, Failure { kind, message }: Failure) -> Error {
        *self.last_failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(message.clone());
        match kind {
            Cause::NotAllowed => Error::HttpRequestDenied,
            Cause::Timeout => Error::HttpResponseTimeout,
            Cause::Refused | Cause::Certificate | Cause::Other => Error::InternalError(Some(message)),
        }
    }
}

impl WasiHttpHooks for HttpGate {
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        options: Option<RequestOptions>,
        _: HttpFuture<()>,
    ) -> HttpFuture<HttpReply> {
        let timeout = options.and_then(|options| options.first_byte_timeout).unwrap_or(READ_TIMEOUT);
        let gate = self.clone();
        Box::new(async move { gate.send_wasi(request, timeout).await })
    }
}
