//! What ClickHouse and Kafka each provide to an output.

use std::fmt;
use std::time::Instant;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::progress::TableProgress;
use super::source::SourceTable;
use crate::error::Error;

/// The name under which a receiver gets the version of a row.
pub const VERSION: &str = "pritok_version";

pub type SendResult<T> = Result<T, SendError>;

#[derive(Debug)]
pub enum SendError {
    /// The other tables can go on.
    Table(Error),
    /// No table can be sent now.
    Output(Error),
    /// The receiver no longer has the table, so it must be copied again.
    Lost(Error),
    /// A value of this column fits only a wider type, so the table must be copied again.
    NarrowColumn(String),
}

pub trait Receiver: Send + Sync {
    /// The product's name.
    fn kind(&self) -> &'static str;

    /// When it changes, every table is copied again.
    fn destination(&self) -> String;

    /// Says what it has reached, for `doctor`.
    fn check(&self) -> BoxFuture<'_, SendResult<String>>;

    /// Changes nothing in the receiver.
    fn open<'a>(
        &'a self,
        table: &'a SourceTable,
        progress: &TableProgress,
    ) -> BoxFuture<'a, SendResult<Box<dyn Target + 'a>>>;

    /// Called after an error. It forgets what may have become wrong, such as what it knows of the server.
    fn reset(&self);

    /// Whether it keeps each version of a row, of which a reader takes the last. Otherwise it keeps a mark for each
    /// deleted row, until the table is copied again.
    fn is_log(&self) -> bool;
}

/// One copy of one table in a receiver. Every method can be repeated.
pub trait Target: Send + Sync {
    /// What [`Self::encode`] gets, as SQL over the rows `s` of [`SourceTable`].
    fn select_list(&self) -> String;

    /// Adds a row of a binary `COPY` to the batch.
    fn encode(&self, row: &[u8], batch: &mut Batch) -> SendResult<()>;

    fn batch_bytes(&self) -> usize;

    /// An encoded key, for people.
    fn key_text(&self, key: &[u8]) -> String;

    /// Before the first row. Returns whether it has rows of an earlier copy.
    fn create(&self) -> BoxFuture<'_, SendResult<bool>>;

    /// Returns when the receiver has stored all of it. At `confirmed_at`, this process still held the output.
    fn send(&self, batch: Batch, confirmed_at: Instant) -> BoxFuture<'_, SendResult<()>>;

    /// After the last row of the copy: shows it to readers.
    fn publish(&self) -> BoxFuture<'_, SendResult<()>>;

    /// Gives all that it has, in the form of [`Self::encode`]. It stops when `out` is closed.
    fn read_back(&self, out: mpsc::Sender<Batch>) -> BoxFuture<'_, SendResult<()>>;
}

/// Encoded rows, one after another. Each begins with its key.
#[derive(Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    rows: Vec<RowEnd>,
}

struct RowEnd {
    key: usize,
    row: usize,
    is_deleted: bool,
}

impl Batch {
    /// Call it after the row's bytes were added. Its key ends at `key_end`.
    pub fn end_row(&mut self, key_end: usize, is_deleted: bool) {
        self.rows.push(RowEnd { key: key_end, row: self.bytes.len(), is_deleted });
    }

    /// A deleted row has no value.
    pub fn add(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.bytes.extend_from_slice(key);
        let key_end = self.bytes.len();
        self.bytes.extend_from_slice(value.unwrap_or_default());
        self.end_row(key_end, value.is_none());
    }

    /// The memory that it takes.
    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(self.rows.as_slice())
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The key and the value of each.
    pub fn rows(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let starts = [0].into_iter().chain(self.rows.iter().map(|end| end.row));
        starts.zip(&self.rows).map(|(start, end)| {
            (&self.bytes[start..end.key], (!end.is_deleted).then(|| &self.bytes[end.key..end.row]))
        })
    }
}

impl From<Error> for SendError {
    fn from(error: Error) -> Self {
        Self::Table(error)
    }
}

impl From<sqlx::Error> for SendError {
    fn from(error: sqlx::Error) -> Self {
        Self::Table(error.into())
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table(error) | Self::Output(error) | Self::Lost(error) => error.fmt(out),
            Self::NarrowColumn(name) => write!(out, "a value of {name} needs a wider type"),
        }
    }
}
