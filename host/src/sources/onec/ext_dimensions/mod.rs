//! The job that reads the sub-conto of accounting registers. 1C does not send them with a record set.
//!
//! Each write of a record set queues its recorder, even if no row has changed: a new posting can differ in its sub-conto
//! alone. The job takes recorders off the queue in the transaction that stores what it has read.

mod queue;
mod read;
mod store;

use std::collections::BTreeSet;
use std::time::Duration;

use sqlx::PgConnection;

use super::base::Base;
use crate::error::Result;
use crate::jobs::{self, Job, JobContext, JobId, JobKind, Lease, Mode, Next};
use crate::model::NameList;
use crate::postgres::{Database, Lock};
use crate::warehouse::names;
use store::RegisterTables;

const POLL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct ExtDimensionsJob<'a> {
    base: &'a Base,
    db: &'a Database,
    registers: &'a NameList,
    /// The registers whose tables and queue this job has checked.
    prepared: BTreeSet<String>,
}

impl Job for ExtDimensionsJob<'_> {
    type Output = ();

    fn id(&self) -> Option<JobId> {
        Some(JobId(JobKind::ExtDimensions, "sub-conto".to_owned()))
    }

    fn interval(&self) -> Duration {
        RETRY_INTERVAL
    }

    async fn step(&mut self, context: &mut JobContext) -> Result<Next<()>> {
        if self.registers.is_empty() {
            return queue::follow_only(&mut *self.db.pool().acquire().await?, self.registers)
                .await
                .map(Next::Skipped);
        }
        let stop = context.stop.clone();
        let work =
            async |lease: &mut Lease| jobs::until_stopped(&stop, self.read_some(&mut lease.conn)).await;
        Ok(match (context.with_lease(Lock::ExtDimensions, work).await?, context.mode) {
            (true, _) => Next::Succeeded(Duration::ZERO),
            (false, Mode::Loop) => Next::Succeeded(POLL),
            (false, Mode::Once) => Next::Done(()),
        })
    }
}

impl<'a> ExtDimensionsJob<'a> {
    pub fn new(base: &'a Base, db: &'a Database, registers: &'a NameList) -> Self {
        Self { base, db, registers, prepared: BTreeSet::new() }
    }

    /// True if there may be more. A register that fails holds up no other.
    async fn read_some(&mut self, conn: &mut PgConnection) -> Result<bool> {
        if self.prepared.is_empty() {
            queue::follow_only(conn, self.registers).await?;
        }
        let (mut has_read, mut result) = (false, Ok(()));
        for (register, table) in names::of_tables_starting(conn, "AccountingRegister_").await? {
            if self.registers.has(&register, &table) {
                let read = self.read_register(conn, &register).await;
                has_read |= read.as_ref().is_ok_and(|has_read| *has_read);
                result = result.and(
                    read.map(drop)
                        .map_err(|error| error.during(format!("reading the sub-conto of {register}"))),
                );
            }
        }
        result.map(|()| has_read)
    }

    async fn read_register(&mut self, conn: &mut PgConnection, register: &str) -> Result<bool> {
        let Some(tables) =
            RegisterTables::find(self.db, conn, &*self.base.metadata().await?, register).await?
        else {
            return Ok(false);
        };
        tables.repair(conn).await?;
        if !self.prepared.contains(register) {
            tables.index_period().await?;
            queue::follow(conn, register).await?;
            self.prepared.insert(register.to_owned());
        }
        let recorders = queue::take(conn, &tables).await?;
        read::read_all(self.base, conn, &tables, &recorders).await.map(|()| !recorders.is_empty())
    }
}
