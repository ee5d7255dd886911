//! Servers on loopback that stand in front of the simulator: TLS, a proxy, and replies written by a test.

use std::pin::Pin;
use std::sync::{Arc, Mutex};

use openssl::ssl::{Ssl, SslContext};
use pritok_e2e::Site;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_openssl::SslStream;

/// `host:port` of a URL.
pub fn address(url: &str) -> &str {
    url.split('/').nth(2).unwrap()
}

/// Gives the address that it listens on.
pub async fn serve<F: Future<Output = io::Result<()>> + Send + 'static>(
    answer: impl Fn(TcpStream) -> F + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(answer(client));
        }
    });
    address
}

/// An OpenSSL server that passes what it decrypts to `url`. Gives that URL by way of itself.
pub async fn tls(url: &str, context: SslContext) -> String {
    let behind = address(url).to_owned();
    let own = serve(move |client| {
        let (mut client, behind) =
            (SslStream::new(Ssl::new(&context).unwrap(), client).unwrap(), behind.clone());
        async move {
            Pin::new(&mut client).accept().await.map_err(io::Error::other)?;
            io::copy_bidirectional(&mut client, &mut TcpStream::connect(behind).await?).await.map(drop)
        }
    });
    url.replace(address(url), &own.await).replace("http:", "https:")
}

/// Closes each connection at the client's first bytes, as Windows does when it shares no cipher.
pub async fn closing() -> String {
    serve(|mut client| async move { client.read_u8().await.map(drop) }).await
}

async fn read_head(client: &mut TcpStream) -> io::Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(client.read_u8().await?);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}

/// What is sent in place of 1C's reply.
pub struct Answer {
    pub start: String,
    /// Follows again and again, until the client leaves. An empty one leaves the connection silent.
    pub endless: Option<String>,
}

impl Answer {
    pub fn page(status: &str, headers: &str, text: &str) -> Self {
        let page = format!("<html><body>{text}</body></html>");
        let start = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {}\r\n\r\n{page}", page.len());
        Self { start, endless: None }
    }

    pub fn endless(start: &str, piece: &str) -> Self {
        Self { start: format!("HTTP/1.1 200 OK\r\n\r\n{start}"), endless: Some(piece.to_owned()) }
    }
}

/// A web server or a proxy. It reaches only the one server that it was started for.
pub struct Front {
    pub address: String,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Front {
    /// `rule` sees the head of each request, and may answer it.
    pub async fn start(url: &str, rule: impl Fn(&str) -> Option<Answer> + Send + Sync + 'static) -> Self {
        let (behind, rule, heads) =
            (address(url).to_owned(), Arc::new(rule), Arc::new(Mutex::new(Vec::new())));
        let seen = heads.clone();
        let address = serve(move |mut client| {
            let (behind, rule, seen) = (behind.clone(), rule.clone(), seen.clone());
            async move {
                let head = read_head(&mut client).await?;
                seen.lock().unwrap().push(head.clone());
                match rule(&head) {
                    Some(answer) => send(client, answer).await,
                    None => pass_on(client, &head, &behind).await,
                }
            }
        });
        Self { address: address.await, heads }
    }

    /// The site's OData address by way of this server.
    pub fn url_of(&self, site: &Site) -> String {
        site.onec.url().replace(address(site.onec.url()), &self.address)
    }

    /// The heads of the requests since the last call.
    pub fn take_heads(&self) -> Vec<String> {
        std::mem::take(&mut self.heads.lock().unwrap())
    }
}

async fn pass_on(mut client: TcpStream, head: &str, behind: &str) -> io::Result<()> {
    let mut server = TcpStream::connect(behind).await?;
    if head.starts_with(&format!("CONNECT {behind} ")) {
        client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
    } else {
        // One request for each connection, so that the rule sees them all.
        server.write_all(head.replace("\r\n\r\n", "\r\nConnection: close\r\n\r\n").as_bytes()).await?;
    }
    io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

async fn send(mut client: TcpStream, answer: Answer) -> io::Result<()> {
    client.write_all(answer.start.as_bytes()).await?;
    match answer.endless.as_deref() {
        None => Ok(()),
        Some("") => client.read_u8().await.map(drop),
        Some(piece) => loop {
            client.write_all(piece.as_bytes()).await?;
            // Short pieces come slowly.
            if piece.len() < 100 {
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            }
        },
    }
}
