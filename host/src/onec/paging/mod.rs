//! Reading an object from 1C page by page, as lightly as 1C allows.

pub mod lookup;
mod overlap;
mod query;
mod size;
mod walk;
mod window;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::atom::Expected;
use super::base::Base;
use super::client::Failure;
use super::decoder::Arrival;
use super::intake::Intake;
use super::metadata::layout::Form;
use super::subject::Subject;
use crate::error::{Error, ErrorKind, Result};
use lookup::Witnesses;
use walk::{Answer, Terrain, Verdict, Walk};

/// A count only feeds the progress bar and the first window, and is not worth waiting for.
const COUNT_PATIENCE: Duration = Duration::from_secs(15);

/// How far the reading of an object has come.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cursor {
    walk: Walk,
    pub witnesses: Witnesses,
    pub entries: u64,
    /// How many entries 1C said there were at the start.
    pub total: Option<u64>,
}

impl Cursor {
    pub async fn start(base: &Base, subject: &Subject, batch_size: u64) -> Self {
        let count = tokio::time::timeout(COUNT_PATIENCE, base.client.fetch(&query::count(subject))).await;
        let text = count.ok().and_then(|reply| String::from_utf8(reply.ok()?.head(64).ok()?).ok());
        let total = text.and_then(|text| text.trim_start_matches('\u{feff}').trim().parse().ok());
        let terrain = match subject.layout.form {
            _ if subject.date_field().is_none() => Terrain::Undated,
            Form::RecordSet => Terrain::RecordSets,
            _ => Terrain::Ordered,
        };
        let walk = Walk::new(terrain, &subject.period, chrono::Local::now().naive_local(), batch_size, total);
        Self { walk, witnesses: Witnesses::new(), entries: 0, total }
    }

    pub fn limit(&mut self, batch_size: u64) {
        self.walk.limit(batch_size);
    }

    /// The replies that make up the next page with entries; none after the last.
    pub async fn next<'a>(&mut self, base: &'a Base, subject: &Subject) -> Result<Vec<Intake<'a>>> {
        'pages: while let Some(ask) = self.walk.ask() {
            let (mut replies, mut bytes, mut took) = (Vec::new(), 0, Duration::ZERO);
            for part in self.walk.requests(ask) {
                let request = query::page(subject, part);
                tracing::debug!("asking for {request}");
                let expected = Expected::Page(subject.date_field().map(str::to_owned));
                let arrival = match Arrival::fetch_retrying(base, &request, expected, is_too_heavy).await {
                    Ok(arrival) => arrival,
                    Err(failure) if is_too_heavy(&failure) && self.walk.lighten() => {
                        tracing::warn!("{}; asking for less", failure.error);
                        continue 'pages;
                    }
                    Err(failure) => return Err(failure.error.during(format!("reading {request}"))),
                };
                (bytes, took) = (bytes + arrival.reply.len(), took + arrival.reply.took);
                let reading = Intake::read(base, arrival);
                replies.insert(0, reading.await.map_err(|error| error.during(format!("reading {request}")))?);
            }
            let notes = || replies.iter().map(Intake::notes);
            let keys: Vec<_> = notes().flat_map(|notes| notes.keys.iter().copied()).collect();
            let dates: Vec<_> = notes().flat_map(|notes| notes.dates.iter().copied()).collect();
            match self.walk.take(&Answer { keys: &keys, dates: &dates, bytes, took }) {
                Verdict::Keep(new) if !keys.is_empty() => {
                    self.entries += new;
                    self.witnesses.extend(notes().flat_map(|notes| notes.witnesses.clone()));
                    return Ok(replies);
                }
                Verdict::Keep(_) | Verdict::Discard => {}
                Verdict::Stuck => {
                    let message = "1C's pages do not join up: its order keeps changing, or it ignores $skip. \
                                   Try a larger --batch-size, or a time when the object is not being rewritten";
                    return Err(Error::new(ErrorKind::Refused, message));
                }
            }
        }
        Ok(Vec::new())
    }
}

fn is_too_heavy(failure: &Failure) -> bool {
    matches!(failure.error.kind(), ErrorKind::OnecOutOfMemory | ErrorKind::OnecTimeout)
        || failure.status == Some(504)
}
