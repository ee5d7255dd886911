//! Messages in packets, over TCP with or without TLS.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection, Stream};

pub const BATCH: u8 = 1;
pub const RPC: u8 = 3;
pub const REPLY: u8 = 4;
pub const ATTENTION: u8 = 6;
pub const LOGIN: u8 = 16;
pub const PRELOGIN: u8 = 18;
const HEADER: usize = 8;
const SEND_BYTES: usize = 256 << 10;

pub struct Link {
    pub tcp: TcpStream,
    pub tls: Option<ServerConnection>,
    pub packet_size: usize,
}

impl Link {
    fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => Stream::new(tls, &mut self.tcp).read_exact(buffer),
            None => self.tcp.read_exact(buffer),
        }
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return self.tcp.write_all(bytes) };
        let mut stream = Stream::new(tls, &mut self.tcp);
        stream.write_all(bytes).and_then(|()| stream.flush())
    }

    /// A message's type and body.
    pub fn receive(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let (mut header, mut body) = ([0; HEADER], Vec::new());
        while header[1] & 1 == 0 {
            self.read_exact(&mut header)?;
            let (start, size) = (body.len(), usize::from(u16::from_be_bytes([header[2], header[3]])));
            body.resize(start + size.saturating_sub(HEADER), 0);
            self.read_exact(&mut body[start..])?;
        }
        Ok((header[0], body))
    }

    /// Unless `is_whole`, the last packet promises more.
    pub fn send(&mut self, kind: u8, body: &[u8], is_whole: bool) -> io::Result<()> {
        let (parts, mut out) = (body.chunks(self.packet_size - HEADER), Vec::new());
        let last = parts.len();
        for (number, part) in (1..).zip(parts) {
            let [high, low] = ((part.len() + HEADER) as u16).to_be_bytes();
            out.extend([kind, u8::from(is_whole && number == last), high, low, 0, 0, number as u8, 0]);
            out.extend_from_slice(part);
            if out.len() > SEND_BYTES || number == last {
                self.write_all(&out)?;
                out.clear();
            }
        }
        Ok(())
    }

    /// In TDS 7 the handshake travels inside PRELOGIN packets.
    pub fn shake_hands(&mut self, config: Arc<ServerConfig>) -> io::Result<()> {
        let mut tls = ServerConnection::new(config).map_err(io::Error::other)?;
        while tls.is_handshaking() {
            let (received, mut flight) = (self.receive()?.1, Vec::new());
            let mut unread = received.as_slice();
            while !unread.is_empty() {
                tls.read_tls(&mut unread)?;
                tls.process_new_packets().map_err(io::Error::other)?;
            }
            while tls.wants_write() {
                tls.write_tls(&mut flight)?;
            }
            self.send(PRELOGIN, &flight, true)?;
        }
        self.tls = Some(tls);
        Ok(())
    }
}
