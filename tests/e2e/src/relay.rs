use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::TestDatabase;

/// Stands between the program and PostgreSQL, so that a test can take the database away.
pub struct Relay {
    pub url: String,
    open: Arc<watch::Sender<bool>>,
}

impl Relay {
    pub async fn to(db: &TestDatabase) -> Self {
        let server = db.url.split(['@', '/']).nth(3).expect("a URL with a login").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a loopback port");
        let url = db.url.replace(&server, &listener.local_addr().expect("an address").to_string());
        let open = Arc::new(watch::Sender::new(true));
        let watched = open.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, server.clone(), watched.subscribe()));
            }
        });
        Self { url, open }
    }

    /// Closing cuts every connection, and each new one at once.
    pub fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }
}

async fn carry(
    mut client: TcpStream,
    server: String,
    mut open: watch::Receiver<bool>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        biased;
        _ = open.wait_for(|open| !open) => Ok(()),
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.map(drop),
    }
}
