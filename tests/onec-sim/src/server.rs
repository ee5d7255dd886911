//! The listening socket and its connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::request::Request;
use crate::state::Shared;
use crate::transfer;

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// Serves until it is stopped or dropped.
pub(crate) struct Server {
    alive: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Server {
    pub fn start(socket: TcpSocket, tls: Option<TlsAcceptor>, shared: Arc<Shared>) -> io::Result<Self> {
        let (alive, dropped) = oneshot::channel();
        Ok(Self { alive, task: tokio::spawn(accept(socket.listen(1024)?, tls, shared, dropped)) })
    }

    /// Returns once the port and every connection are closed.
    pub async fn stop(self) {
        drop(self.alive);
        self.task.await.ok();
    }
}

async fn accept(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    shared: Arc<Shared>,
    mut dropped: oneshot::Receiver<()>,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            _ = &mut dropped => return connections.shutdown().await,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => if let Ok((stream, _)) = accepted {
                connections.spawn(connection(stream, tls.clone(), shared.clone()));
            }
        }
    }
}

async fn connection(mut stream: TcpStream, tls: Option<TlsAcceptor>, shared: Arc<Shared>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let reset = match tls {
        Some(tls) => serve(tls.accept(&mut stream).await?, shared).await,
        None => serve(&mut stream, shared).await,
    };
    if reset { stream.set_zero_linger() } else { Ok(()) }
}

/// Tells whether the connection should end with a reset.
async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, shared: Arc<Shared>) -> bool {
    let reset = Arc::new(AtomicBool::new(false));
    let flag = reset.clone();
    let service = service_fn(move |request: hyper::Request<Incoming>| {
        // A task of its own: like 1C, the simulator finishes a request whose client has left.
        let (shared, (head, body)) = (shared.clone(), request.into_parts());
        let work = tokio::spawn(async move {
            let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
            transfer::respond(shared, Request::new(head, body)).await
        });
        let flag = flag.clone();
        async move { work.await?.inspect_err(|_| flag.store(true, Ordering::Relaxed)) }
    });
    // A client that hangs up is no failure of the simulator.
    http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok();
    reset.load(Ordering::Relaxed)
}
