use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::TestDatabase;

/// A request with rows is larger than this, and most others are smaller.
const LARGE_REQUEST: usize = 700;

/// Stands between the program and a server, so that a test can take the server away.
pub struct Relay {
    pub url: String,
    link: Arc<watch::Sender<Link>>,
    faults: Arc<Faults>,
}

#[derive(Default)]
struct Faults {
    delay_millis: AtomicU64,
    cuts_large_request: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Open,
    Closed,
    Silent,
}

impl Relay {
    pub async fn to(db: &TestDatabase) -> Self {
        Self::start(&db.url, server_of(db), None).await
    }

    /// For any server at `host:port`. Its `url` is its own `host:port`.
    pub async fn to_address(server: &str) -> Self {
        Self::start(server, server, None).await
    }

    /// A connection that sends this text passes nothing more, and stays open.
    pub async fn stalling_after(db: &TestDatabase, text: &'static str) -> Self {
        Self::start(&db.url, server_of(db), Some(text)).await
    }

    async fn start(url: &str, server: &str, last_text: Option<&'static str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a loopback port");
        let url = url.replace(server, &listener.local_addr().expect("an address").to_string());
        let (server, faults) = (server.to_owned(), Arc::<Faults>::default());
        let link = Arc::new(watch::Sender::new(Link::Open));
        let (watched, shared) = (link.clone(), faults.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, server.clone(), watched.subscribe(), shared.clone(), last_text));
            }
        });
        Self { url, link, faults }
    }

    /// Each piece of a request waits this long.
    pub fn set_delay(&self, millis: u64) {
        self.faults.delay_millis.store(millis, Ordering::Relaxed);
    }

    /// Passes on a part of the next large request, and closes its connection. Returns when that has happened.
    pub async fn cut_large_request(&self) {
        let is_due = &self.faults.cuts_large_request;
        is_due.store(true, Ordering::Relaxed);
        crate::until("a large request", || !is_due.load(Ordering::Relaxed)).await;
    }

    /// Closing cuts every connection, and each new one at once.
    pub fn set_open(&self, open: bool) {
        self.link.send_replace(if open { Link::Open } else { Link::Closed });
    }

    /// Every connection, old or new, passes nothing more and is never closed on the program's side. That
    /// stays so for these connections when the relay is opened again.
    pub fn go_silent(&self) {
        self.link.send_replace(Link::Silent);
    }
}

fn server_of(db: &TestDatabase) -> &str {
    db.url.split(['@', '/']).nth(3).expect("a URL with a login")
}

async fn carry(
    mut client: TcpStream,
    server: String,
    mut link: watch::Receiver<Link>,
    faults: Arc<Faults>,
    last_text: Option<&str>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let sending = async {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from_client.read(&mut buffer).await?;
            let sent = &buffer[..length];
            let read_at = Instant::now();
            while read_at.elapsed() < Duration::from_millis(faults.delay_millis.load(Ordering::Relaxed)) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            if length > LARGE_REQUEST && faults.cuts_large_request.swap(false, Ordering::Relaxed) {
                return to_server.write_all(&sent[..length * 3 / 4]).await;
            }
            to_server.write_all(sent).await?;
            if length == 0 {
                return Ok(());
            }
            if last_text.is_some_and(|text| sent.windows(text.len()).any(|part| part == text.as_bytes())) {
                std::future::pending::<()>().await;
            }
        }
    };
    let is_silent = tokio::select! {
        biased;
        link = link.wait_for(|link| *link != Link::Open) => link.is_ok_and(|link| *link == Link::Silent),
        sent = sending => return sent,
        answered = tokio::io::copy(&mut from_server, &mut to_client) => return answered.map(drop),
    };
    if is_silent {
        tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await?;
    }
    Ok(())
}
