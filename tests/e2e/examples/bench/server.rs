//! A 1C that takes no time: it answers from memory, so that only its client is measured.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use axum::serve::ListenerExt;
use onec_sim::DEFAULT_NODE;

use crate::workload::Entries;

#[derive(Default)]
pub struct Base {
    metadata: Bytes,
    /// Each is a feed in pieces, and stays first until it is acknowledged.
    pub packages: VecDeque<Vec<Bytes>>,
    /// What any entity set holds.
    pub set: Option<Entries>,
    pub requests: usize,
    /// For each package, the time from its select to its acknowledgement.
    pub turns: Vec<Duration>,
    selected_at: Option<Instant>,
    sent: usize,
}

#[derive(Clone)]
pub struct Server {
    pub url: String,
    base: Arc<Mutex<Base>>,
}

impl Server {
    pub async fn start(metadata: Bytes) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a loopback port");
        let url = format!("http://{}/base/odata/standard.odata", listener.local_addr().expect("an address"));
        let server = Self { url, base: Arc::new(Mutex::new(Base { metadata, ..Base::default() })) };
        let app = axum::Router::new().fallback(answer).with_state(server.clone());
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).expect("a TCP socket"));
        tokio::spawn(async { axum::serve(listener, app).await });
        server
    }

    pub fn base(&self) -> MutexGuard<'_, Base> {
        self.base.lock().expect("no panic")
    }
}

async fn answer(State(server): State<Server>, uri: Uri) -> impl IntoResponse {
    let pieces = server.base().answer(&uri.to_string().replace("%24", "$"));
    let length: usize = pieces.iter().map(Bytes::len).sum();
    let stream = futures_util::stream::iter(pieces.into_iter().map(Ok::<_, Infallible>));
    ([(header::CONTENT_LENGTH, length)], Body::from_stream(stream))
}

impl Base {
    fn answer(&mut self, target: &str) -> Vec<Bytes> {
        self.requests += 1;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let option = |name| query.split('&').find_map(|pair| pair.strip_prefix(name)?.parse::<usize>().ok());
        let text = match (path.rsplit('/').next().unwrap_or_default(), &self.set) {
            ("$metadata", _) => return vec![self.metadata.clone()],
            ("SelectChanges", _) => {
                (self.selected_at, self.sent) =
                    (Some(Instant::now()), option("MessageNo=").expect("a number"));
                match self.packages.front() {
                    Some(package) => return package.clone(),
                    None => "<feed xmlns='http://www.w3.org/2005/Atom'/>".to_owned(),
                }
            }
            ("NotifyChangesReceived", _) => {
                self.turns.extend(self.selected_at.map(|at| at.elapsed()));
                self.packages.pop_front();
                String::new()
            }
            (plan, _) if plan.starts_with("ExchangePlan_") => serde_json::json!({ "value": [{
                "Ref_Key": DEFAULT_NODE, "Code": "warehouse", "Description": "", "DeletionMark": false,
                "SentNo": self.sent.to_string(), "ReceivedNo": self.turns.len().to_string(),
            }] })
            .to_string(),
            ("$count", Some(set)) => set.count().to_string(),
            (_, Some(set)) => {
                return set.feed(option("$skip=").unwrap_or(0), option("$top=").unwrap_or(usize::MAX));
            }
            (_, None) => panic!("the benchmark does not expect {target}"),
        };
        vec![text.into()]
    }
}
