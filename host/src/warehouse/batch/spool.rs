//! Many `COPY` streams, filled side by side in a fixed amount of memory.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use sqlx::PgConnection;

use crate::error::{Error, Result};
use crate::model::copy;

/// What all streams together hold before they go to disk.
const MEMORY_BYTES: usize = 4 << 20;
const SEND_BYTES: usize = 512 << 10;

#[derive(Debug, Clone, Copy)]
pub struct StreamId(usize);

pub struct Spool {
    dir: PathBuf,
    /// One for all streams: a package can touch more tables than a process may open files.
    file: Option<Arc<File>>,
    file_len: u64,
    streams: Vec<Stream>,
    in_memory: usize,
}

#[derive(Default)]
struct Stream {
    on_disk: Vec<Range<u64>>,
    tail: Vec<u8>,
}

impl Spool {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, file: None, file_len: 0, streams: Vec::new(), in_memory: 0 }
    }

    pub fn open_stream(&mut self) -> StreamId {
        self.streams.push(Stream::default());
        StreamId(self.streams.len() - 1)
    }

    #[inline]
    pub fn append(
        &mut self,
        stream: StreamId,
        write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        let tail = &mut self.streams[stream.0].tail;
        let before = tail.len();
        write(tail)?;
        self.in_memory += tail.len() - before;
        if self.in_memory > MEMORY_BYTES { self.spill() } else { Ok(()) }
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(Arc::new(tempfile::tempfile_in(&self.dir)?)),
        };
        for stream in self.streams.iter_mut().filter(|stream| !stream.tail.is_empty()) {
            let tail = std::mem::take(&mut stream.tail);
            file.write_all(&tail)?;
            stream.on_disk.push(self.file_len..self.file_len + tail.len() as u64);
            self.file_len += tail.len() as u64;
        }
        self.in_memory = 0;
        Ok(())
    }

    /// Sends a stream's rows to `target`: a table, perhaps with a list of columns.
    pub async fn copy_into(&self, conn: &mut PgConnection, stream: StreamId, target: &str) -> Result<()> {
        let stream = &self.streams[stream.0];
        let mut copy = conn.copy_in_raw(&format!("COPY {target} FROM STDIN (FORMAT binary)")).await?;
        copy.send(copy::HEADER).await?;
        for (file, range) in
            self.file.iter().flat_map(|file| stream.on_disk.iter().map(move |range| (file, range)))
        {
            for start in range.clone().step_by(SEND_BYTES) {
                let (file, mut bytes) = (file.clone(), vec![0; SEND_BYTES.min((range.end - start) as usize)]);
                let read = tokio::task::spawn_blocking(move || {
                    file.read_exact_at(&mut bytes, start).map(|()| bytes)
                });
                copy.send(read.await?.map_err(Error::spool)?).await?;
            }
        }
        for bytes in stream.tail.chunks(SEND_BYTES) {
            copy.send(bytes).await?;
        }
        copy.send(copy::TRAILER).await?;
        copy.finish().await?;
        Ok(())
    }
}
