//! A reply's body, kept in a temporary file: 1C is released as soon as it has sent it, and no
//! transaction waits on the network. The file has no name, so none is ever left behind.

mod file;

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
pub use file::ReplyReader;
use file::{ReplyFile, Sink};
use futures_util::future::BoxFuture;

use super::complaint::{self, Complaint};
use super::xml::XmlError;
use crate::error::{Error, ErrorKind, Result};

/// So much lives and dies in the page cache, where packing it would only cost time. More would be
/// written out, and take the disk from PostgreSQL.
const PLAIN_BYTES: u64 = 256 << 20;
const WRITE_BYTES: u64 = 1 << 20;
/// Each piece can keep a larger buffer of the HTTP client alive.
const WRITE_PIECES: usize = 32;

pub struct Reply {
    file: ReplyFile,
    len: u64,
    /// From the request to its last byte.
    pub took: Duration,
}

/// Writes in the background while more arrives.
pub struct ReplyWriter {
    file: ReplyFile,
    len: u64,
    waiting: Vec<Bytes>,
    /// Where the waiting bytes belong.
    waiting_at: u64,
    sink: BoxFuture<'static, Result<Sink>>,
}

impl ReplyWriter {
    pub fn create(spool_dir: &Path) -> Result<Self> {
        Self::followed(spool_dir).map(|(writer, _)| writer)
    }

    /// With a reader that waits for what is still to be written, and ends when the writer does.
    pub fn followed(spool_dir: &Path) -> Result<(Self, ReplyReader)> {
        let file = ReplyFile::create(spool_dir, PLAIN_BYTES)
            .map_err(|error| Error::spool(error).during(spool_dir.display()))?;
        let (sink, reader) = file.fill();
        Ok((
            Self { file, len: 0, waiting: Vec::new(), waiting_at: 0, sink: Box::pin(async { Ok(sink) }) },
            reader,
        ))
    }

    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.len += bytes.len() as u64;
        self.waiting.push(bytes);
        if self.len - self.waiting_at >= WRITE_BYTES || self.waiting.len() >= WRITE_PIECES {
            self.write_waiting().await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Reply> {
        self.write_waiting().await?;
        self.sink.await?;
        Ok(Reply { file: self.file, len: self.len, took: Duration::ZERO })
    }

    /// Waits for the write before, and not for this one.
    async fn write_waiting(&mut self) -> Result<()> {
        let (mut sink, pieces) = ((&mut self.sink).await?, std::mem::take(&mut self.waiting));
        self.waiting_at = self.len;
        let writing = tokio::task::spawn_blocking(move || sink.write(&pieces).map(|()| sink));
        self.sink = Box::pin(async { writing.await?.map_err(Error::spool) });
        Ok(())
    }
}

impl Reply {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn reader(&self) -> ReplyReader {
        self.file.reader()
    }

    /// At most so many bytes from the beginning.
    pub fn head(&self, bytes: u64) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.reader().take(bytes).read_to_end(&mut head).map_err(Error::spool)?;
        Ok(head)
    }

    /// Fails on an error page, which can come with the status 200.
    pub fn refuse_complaint(&self) -> Result<()> {
        match Complaint::read(&self.head(complaint::MAX_BYTES)?) {
            Complaint { form: Some(form), text, .. } => {
                Err(bad_reply(format!("is {form}, though its status is 200: {text}")))
            }
            _ => Ok(()),
        }
    }

    /// The error for a reply that is not the document asked for. An error page speaks for itself.
    pub fn refusal(&self, fault: XmlError) -> Error {
        match fault {
            XmlError::Io(error) => Error::spool(error),
            XmlError::Document(fault) => self.refuse_complaint().err().unwrap_or_else(|| bad_reply(fault)),
        }
    }
}

fn bad_reply(fault: String) -> Error {
    Error::new(ErrorKind::OnecBadReply, format!("1C's reply {fault}"))
}
