//! Asking 1C for the entries of some recorders with their sub-conto. A request is never paged: what is too large is split
//! by period, then by recorder, and then by account.

use chrono::NaiveDateTime;
use sqlx::PgConnection;

use super::store::{Recorder, RegisterTables};
use crate::error::{Error, ErrorKind, Result};
use crate::sources::onec::base::Base;
use crate::sources::onec::client::{Failure, TooHeavy};
use crate::sources::onec::virtual_table;

const LINES_AT_ONCE: i64 = 5000;
/// One request for a period replaces many, so it may also bring some entries of other recorders.
const SPARE_LINES: i64 = 100;

type Period = (NaiveDateTime, NaiveDateTime);

/// `recorders` are in the order of their dates, and those without entries come first.
pub async fn read_all(
    base: &Base,
    conn: &mut PgConnection,
    tables: &RegisterTables<'_>,
    recorders: &[Recorder],
) -> Result<()> {
    let (unposted, posted) =
        recorders.split_at(recorders.partition_point(|recorder| recorder.period.is_none()));
    let mut reader = Reader { base, conn, tables };
    if !unposted.is_empty() {
        virtual_table::clear(reader.conn).await?;
        tables.store(reader.conn, unposted).await?;
    }
    let mut groups = vec![posted];
    while let Some(group) = groups.pop() {
        let Some(period) =
            group.iter().filter_map(|one| one.period).reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)))
        else {
            continue;
        };
        // One entry that cannot be read or stored also fails all that came with it.
        let is_of_entry =
            |error: &Error| [ErrorKind::OnecBadReply, ErrorKind::DatabaseRejected].contains(&error.kind());
        match (reader.read_and_store(group, period).await, group) {
            (Ok(true), _) => {}
            (Err(error), [recorder]) => {
                // So that it does not hold up the others.
                tables.postpone(reader.conn, &recorder.queue_ids).await?;
                return Err(error.during(format!("the recorder {} {}", recorder.ty, recorder.id)));
            }
            (Err(error), _) if !is_of_entry(&error) => return Err(error),
            _ => {
                let (earlier, later) = group.split_at(group.len() / 2);
                groups.extend([later, earlier]);
            }
        }
    }
    Ok(())
}

struct Reader<'a> {
    base: &'a Base,
    conn: &'a mut PgConnection,
    tables: &'a RegisterTables<'a>,
}

impl Reader<'_> {
    /// False if the group is too large for one request. A single recorder never is.
    async fn read_and_store(&mut self, group: &[Recorder], period: Period) -> Result<bool> {
        virtual_table::clear(self.conn).await?;
        if let [recorder] = group {
            self.read_recorder(recorder, period).await??;
        } else if !self.read_period(group, period).await? {
            return Ok(false);
        }
        self.tables.store(self.conn, group).await.map(|_| true)
    }

    async fn fetch(&mut self, (first, last): Period, conditions: &[String]) -> Result<Result<u64, Failure>> {
        let bounds = [("StartPeriod", first), ("EndPeriod", last)];
        let mut request = virtual_table::request(&self.tables.origin, "RecordsWithExtDimensions", &bounds);
        if !conditions.is_empty() {
            request = request.with("$filter", conditions.join(" and "));
        }
        virtual_table::append(self.base, self.conn, &request, &self.tables.properties).await
    }

    /// False if the period is too large for one request.
    async fn read_period(&mut self, group: &[Recorder], period: Period) -> Result<bool> {
        let lines: i64 = group.iter().map(|recorder| recorder.lines).sum();
        if lines > LINES_AT_ONCE
            || self.tables.has_more_lines(self.conn, period, 2 * lines + SPARE_LINES).await?
        {
            return Ok(false);
        }
        match self.fetch(period, &[]).await? {
            // One entry that 1C cannot write also fails the whole period.
            Err(failure) if failure.may_be_too_heavy() || failure.error.kind() == ErrorKind::OnecRejected => {
                Ok(false)
            }
            fetched => Ok(fetched.map(|_| true)?),
        }
    }

    /// Reports differ on whether 1C can filter this table by recorder. Where it cannot, the period alone is asked for.
    async fn read_recorder(&mut self, recorder: &Recorder, period: Period) -> Result<Result<(), Failure>> {
        if let Some(filter) = recorder.filter() {
            match self.fetch(period, std::slice::from_ref(&filter)).await? {
                Ok(1..) => return Ok(Ok(())),
                Ok(0) => {}
                Err(failure) if failure.too_heavy == TooHeavy::Yes => {
                    return self.read_by_account(recorder, Some(filter)).await;
                }
                Err(failure)
                    if [ErrorKind::OnecFailed, ErrorKind::OnecRejected].contains(&failure.error.kind()) => {}
                Err(failure) => return Ok(Err(failure)),
            }
        }
        match self.fetch(period, &[]).await? {
            Err(failure) if failure.may_be_too_heavy() => self.read_by_account(recorder, None).await,
            fetched => Ok(fetched.map(drop)),
        }
    }

    async fn read_by_account(
        &mut self,
        recorder: &Recorder,
        filter: Option<String>,
    ) -> Result<Result<(), Failure>> {
        for (moment, account) in self.tables.moments_and_accounts(self.conn, recorder).await? {
            let of_account =
                format!("{} eq guid'{}'", self.tables.first_account(), account.unwrap_or_default());
            if let Err(failure) = self
                .fetch((moment, moment), &Vec::from_iter(filter.iter().cloned().chain([of_account])))
                .await?
            {
                return Ok(Err(failure));
            }
        }
        Ok(Ok(()))
    }
}
