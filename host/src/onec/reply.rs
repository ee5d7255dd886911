//! A reply's body, kept in a temporary file: 1C is released as soon as it has sent it, and no
//! transaction waits on the network. The file has no name, so none is ever left behind.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use bytes::Bytes;
use tokio::task::JoinHandle;

use super::complaint::{self, Complaint};
use super::xml::XmlError;
use crate::error::{Error, ErrorKind, Result};

const WRITE_BYTES: u64 = 1 << 20;
/// Each piece can keep a larger buffer of the HTTP client alive.
const WRITE_PIECES: usize = 32;

pub struct Reply {
    file: Arc<File>,
    len: u64,
    /// From the request to its last byte.
    pub took: Duration,
}

/// Writes in the background while more arrives, and copies nothing on the way.
pub struct ReplyWriter {
    file: Arc<File>,
    len: u64,
    waiting: Vec<Bytes>,
    /// Where the waiting bytes belong.
    waiting_at: u64,
    writing: Option<JoinHandle<io::Result<()>>>,
    /// Is told the file's length as it grows.
    follower: Option<Sender<u64>>,
}

impl ReplyWriter {
    pub fn create(spool_dir: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(spool_dir)
            .map_err(|error| Error::spool(error).during(spool_dir.display()))?;
        Ok(Self {
            file: Arc::new(file),
            len: 0,
            waiting: Vec::new(),
            waiting_at: 0,
            writing: None,
            follower: None,
        })
    }

    /// A reader that waits for what is still to be written, and ends when this writer does.
    pub fn follow(&mut self) -> ReplyReader {
        let (follower, growth) = mpsc::channel();
        self.follower = Some(follower);
        ReplyReader { file: self.file.clone(), range: 0..0, growth: Some(growth) }
    }

    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.len += bytes.len() as u64;
        self.waiting.push(bytes);
        if self.len - self.waiting_at >= WRITE_BYTES || self.waiting.len() >= WRITE_PIECES {
            self.begin_writing().await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Reply> {
        self.begin_writing().await?;
        self.end_writing().await?;
        Ok(Reply { file: self.file, len: self.len, took: Duration::ZERO })
    }

    async fn begin_writing(&mut self) -> Result<()> {
        self.end_writing().await?;
        let (file, pieces) = (self.file.clone(), std::mem::take(&mut self.waiting));
        let (follower, len) = (self.follower.clone(), self.len);
        self.waiting_at = len;
        self.writing = Some(tokio::task::spawn_blocking(move || {
            pieces.iter().try_for_each(|piece| (&*file).write_all(piece))?;
            // A follower that has met a fault no longer listens.
            let _ = follower.map(|follower| follower.send(len));
            Ok(())
        }));
        Ok(())
    }

    async fn end_writing(&mut self) -> Result<()> {
        match self.writing.take() {
            Some(writing) => writing.await?.map_err(Error::spool),
            None => Ok(()),
        }
    }
}

impl Reply {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn reader(&self) -> ReplyReader {
        ReplyReader { file: self.file.clone(), range: 0..self.len, growth: None }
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

/// Reads by position, so that several can read one file at once.
pub struct ReplyReader {
    file: Arc<File>,
    range: Range<u64>,
    growth: Option<Receiver<u64>>,
}

impl ReplyReader {
    /// Of bytes that arrive so many at a time.
    #[cfg(any(test, feature = "fuzz"))]
    pub fn of(bytes: &[u8], piece: usize) -> io::Result<Self> {
        let (file, (follower, growth)) = (Arc::new(tempfile::tempfile()?), mpsc::channel());
        file.write_all_at(bytes, 0)?;
        for len in (0..bytes.len()).step_by(piece).chain([bytes.len()]) {
            follower.send(len as u64).map_err(io::Error::other)?;
        }
        Ok(Self { file, range: 0..0, growth: Some(growth) })
    }

    /// Another reader, of bytes that are known to have arrived.
    pub fn stretch(&self, range: Range<u64>) -> Self {
        Self { file: self.file.clone(), range, growth: None }
    }
}

impl Read for ReplyReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.range.is_empty()
            && let Some(Ok(len)) = self.growth.as_ref().map(Receiver::recv)
        {
            self.range.end = len;
        }
        let wanted = (self.range.end - self.range.start).min(out.len() as u64) as usize;
        let read = self.file.read_at(&mut out[..wanted], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}
