//! A reply's body, kept in a temporary file: 1C is released as soon as it has sent it, and no
//! transaction waits on the network. The file has no name, so none is ever left behind.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, BufWriter};

use super::complaint::{self, Complaint};
use super::xml::XmlError;
use crate::error::{Error, ErrorKind, Result};

const WRITE_BUFFER: usize = 1 << 20;

pub struct Reply {
    file: File,
    len: u64,
    /// From the request to its last byte.
    pub took: Duration,
}

pub struct ReplyWriter {
    file: BufWriter<tokio::fs::File>,
    len: u64,
}

impl ReplyWriter {
    pub fn create(spool_dir: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(spool_dir)
            .map_err(|error| Error::spool(error).during(spool_dir.display()))?;
        Ok(Self { file: BufWriter::with_capacity(WRITE_BUFFER, file.into()), len: 0 })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).await.map_err(Error::spool)
    }

    pub async fn finish(mut self) -> Result<Reply> {
        self.file.flush().await.map_err(Error::spool)?;
        Ok(Reply { file: self.file.into_inner().into_std().await, len: self.len, took: Duration::ZERO })
    }
}

impl Reply {
    #[cfg(any(test, feature = "fuzz"))]
    pub fn of(bytes: &[u8]) -> io::Result<Self> {
        let file = tempfile::tempfile()?;
        file.write_all_at(bytes, 0).map(|()| Self { file, len: bytes.len() as u64, took: Duration::ZERO })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn bytes(&self, range: Range<u64>) -> impl Read + '_ {
        Stretch { file: &self.file, range }
    }

    /// At most so many bytes from the beginning.
    pub fn head(&self, bytes: u64) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.bytes(0..self.len.min(bytes)).read_to_end(&mut head).map_err(Error::spool)?;
        Ok(head)
    }

    /// The error for a reply that is not the document asked for. An error page speaks for itself.
    pub fn refusal(&self, fault: XmlError) -> Error {
        let fault = match (fault, self.head(complaint::MAX_BYTES).map(|head| Complaint::read(&head))) {
            (XmlError::Io(error), _) => return Error::spool(error),
            (_, Ok(Complaint { form: Some(form), text, .. })) => {
                format!("is {form}, though its status is 200: {text}")
            }
            (XmlError::Document(fault), _) => fault,
        };
        Error::new(ErrorKind::OnecBadReply, format!("1C's reply {fault}"))
    }
}

/// Reads by position, so that several can read one file at once.
struct Stretch<'a> {
    file: &'a File,
    range: Range<u64>,
}

impl Read for Stretch<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.range.end - self.range.start).min(out.len() as u64) as usize;
        let read = self.file.read_at(&mut out[..wanted], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}
