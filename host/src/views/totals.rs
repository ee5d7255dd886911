//! The job that keeps the monthly totals of registers. It sums again only the months in which movements have changed.
//!
//! The warehouse keeps no old values. So a second table lists the months of each recorder, and tells which month a
//! document has left.

use std::time::{Duration, Instant};

use chrono::{DateTime, NaiveDateTime, Utc};
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::catalog::Catalog;
use super::plan;
use super::register::{PERIOD, Register};
use super::sums::{self, both_sides, with_values};
use crate::config::ViewSettings;
use crate::error::Result;
use crate::jobs::{self, Job, JobContext, JobId, JobKind, Lease, Mode, Next};
use crate::model::quote::{ident, literal, timestamptz};
use crate::model::{IS_DELETED, MERGED_ON};
use crate::postgres::{Database, Lock, run};
use crate::warehouse::indexes::{self, WantedIndex};
use crate::warehouse::schema::catalog;
use crate::warehouse::{priority, writes};

const POLL: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MONTH: &str = r#"date_trunc('month', t."Period")"#;

pub struct TotalsJob<'a> {
    db: &'a Database,
    settings: &'a ViewSettings,
    /// With the version of the tables that they were read from.
    registers: (String, Vec<Register>),
}

impl Job for TotalsJob<'_> {
    type Output = ();

    fn id(&self) -> Option<JobId> {
        Some(JobId(JobKind::Views, "monthly totals".to_owned()))
    }

    fn interval(&self) -> Duration {
        5 * POLL
    }

    async fn step(&mut self, context: &mut JobContext) -> Result<Next<()>> {
        let (stop, mut started) = (context.stop.clone(), Instant::now());
        let work = async |lease: &mut Lease| {
            started = Instant::now();
            jobs::until_stopped(&stop, self.update(&mut lease.conn)).await
        };
        context.with_lease(Lock::Totals, work).await?;
        // Results are right without it, so it takes only a small share of the time.
        let wait = (5 * started.elapsed()).clamp(POLL, LONGEST_WAIT);
        Ok(if context.mode == Mode::Loop { Next::Succeeded(wait) } else { Next::Done(()) })
    }
}

impl<'a> TotalsJob<'a> {
    pub fn new(db: &'a Database, settings: &'a ViewSettings) -> Self {
        Self { db, settings, registers: Default::default() }
    }

    async fn update(&mut self, conn: &mut PgConnection) -> Result<()> {
        let version: String =
            sqlx::query_scalar("SELECT pritok_views_version()").fetch_one(&mut *conn).await?;
        if version != self.registers.0 {
            let catalog = Catalog::read(self.db, conn).await?;
            let listed = catalog.shown().filter(|(table, _)| table.is_in(&self.settings.totals));
            let registers: Vec<_> = listed
                .filter_map(|(table, meaning)| plan::register(&catalog, table, meaning, self.settings))
                .collect();
            let (schema, columns) = (self.db.schema(), &["Period".to_owned()]);
            let wanted =
                registers.iter().map(|register| WantedIndex { schema, table: &register.table, columns });
            indexes::build(self.db, "totals", &Vec::from_iter(wanted)).await?;
            self.registers = (catalog.version, registers);
        }
        let mut result = Ok(());
        for register in &self.registers.1 {
            let updated = MonthlyTotals::of(self.db, register).update(conn).await;
            result =
                result.and(updated.map_err(|error| error.during(format!("summing {}", register.origin))));
        }
        result
    }
}

struct MonthlyTotals<'a> {
    db: &'a Database,
    register: &'a Register,
    name: String,
    /// Quoted.
    totals: String,
    recorders: String,
    /// The register's table, and that of its sub-conto.
    sources: Vec<String>,
}

impl<'a> MonthlyTotals<'a> {
    fn of(db: &'a Database, register: &'a Register) -> Self {
        let name = register.totals_name();
        let sources = [&register.table].into_iter().chain(&register.ext_table).cloned().collect();
        Self {
            db,
            register,
            totals: db.relation(&name),
            recorders: ident(&format!("{name}_recorders")),
            name,
            sources,
        }
    }

    async fn update(&self, conn: &mut PgConnection) -> Result<()> {
        let is_current = sqlx::query_scalar("SELECT pritok_totals_until($1) = 'infinity'").bind(&self.name);
        if is_current.fetch_one(&mut *conn).await? {
            return Ok(());
        }
        let (started, boundary) = (Instant::now(), writes::boundary(self.db, &self.sources).await?);
        let sources = Vec::from_iter(self.sources.iter().map(|table| self.db.relation(table))).join(", ");
        // One snapshot for all months. The lock comes first, so that the tables' files are those of the snapshot.
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK TABLE {sources} IN ACCESS SHARE MODE; SET LOCAL random_page_cost = 1.1"
        );
        let mut tx = conn.begin_with(AssertSqlSafe(begin)).await?;
        priority::mark_low_priority(self.db, &mut tx).await?;
        let done_at = sqlx::query_scalar(
            "SELECT done_at FROM pritok_monthly_totals WHERE name = $1 AND files = pritok_files(tables)",
        );
        let done_at: Option<DateTime<Utc>> = done_at.bind(&self.name).fetch_optional(&mut *tx).await?;
        let first_month = match done_at {
            Some(since) => self.sum_changed_months(&mut tx, since).await?,
            None => self.sum_all_months(&mut tx).await.map(|()| Some("'-infinity'".to_owned()))?,
        };
        if let Some(month) = first_month.filter(|_| self.register.has_balance) {
            self.sum_balances(&mut tx, &month).await?;
        }
        let save = sqlx::query(
            "INSERT INTO pritok_monthly_totals (name, register, done_at, changed_months, tables, files)
             VALUES ($1, $2, $3, $4, $5, pritok_files($5))
             ON CONFLICT (name) DO UPDATE SET done_at = $3, files = excluded.files",
        );
        let tables = [&self.sources[..], &[self.name.clone(), format!("{}_recorders", self.name)]].concat();
        let save = save.bind(&self.name).bind(&self.register.origin).bind(boundary.at);
        save.bind(self.changed_months("$1")).bind(tables).execute(&mut *tx).await?;
        tx.commit().await?;
        if done_at.is_none() {
            // Without statistics, PostgreSQL could read a whole register for a few days.
            run(conn, format!("ANALYZE (SKIP_LOCKED) {}, {}, {sources}", self.totals, self.recorders))
                .await?;
            tracing::info!("summed {} by months in {:.1?}", self.register.origin, started.elapsed());
        }
        Ok(())
    }

    fn changed_recorders(&self, since: &str) -> String {
        let of = |table: &String, column: &str| {
            format!("SELECT {} FROM {} WHERE {MERGED_ON} > {since}", ident(column), ident(table))
        };
        let of_ext = self.register.ext_table.iter().map(|table| of(table, "Recorder"));
        let all =
            Vec::from_iter([of(&self.register.table, &self.register.recorder)].into_iter().chain(of_ext));
        format!("ANY(ARRAY(SELECT DISTINCT * FROM ({}) changed))", all.join(" UNION ALL "))
    }

    /// The months that the changed recorders had, and those that they have now.
    fn changed_months(&self, since: &str) -> String {
        format!(
            "SELECT month FROM {} WHERE recorder = {}
             UNION SELECT {MONTH} FROM {} t WHERE {MERGED_ON} > {since} AND {IS_DELETED} IS NOT TRUE",
            self.recorders,
            self.changed_recorders(since),
            ident(&self.register.table)
        )
    }

    fn turnovers(&self, condition: &str) -> String {
        let movements = with_values(sums::movements_where(self.register, condition), both_sides);
        // A month whose sums are all zero keeps its rows, since they also list the months that have balances.
        format!(
            "SELECT false AS is_balance, * FROM ({}) g",
            sums::grouped(self.register, &movements, Some(MONTH), true)
        )
    }

    fn insert_recorders(&self, condition: &str) -> String {
        format!(
            "INSERT INTO {} SELECT DISTINCT t.{}, {MONTH} FROM {} t WHERE {IS_DELETED} IS NOT TRUE AND {PERIOD} IS NOT NULL AND {condition}",
            self.recorders,
            ident(&self.register.recorder),
            ident(&self.register.table)
        )
    }

    async fn sum_all_months(&self, tx: &mut PgConnection) -> Result<()> {
        let Self { totals, recorders, .. } = self;
        if !catalog::exists(tx, totals).await? {
            let create = format!(
                "CREATE TABLE {totals} (is_balance, month) AS {} WITH NO DATA;
                 CREATE INDEX ON {totals} (is_balance, month); ALTER TABLE {totals} REPLICA IDENTITY FULL;
                 COMMENT ON TABLE {totals} IS {}",
                self.turnovers("false"),
                literal(&format!("The monthly totals of {}", self.register.origin))
            );
            run(tx, create).await?;
        }
        // Unlike TRUNCATE, DELETE does not block readers.
        let fill = format!(
            "CREATE TABLE IF NOT EXISTS {recorders} (recorder uuid, month timestamp, PRIMARY KEY (recorder, month));
             DELETE FROM {totals}; DELETE FROM {recorders}; INSERT INTO {totals} {}; {}; ANALYZE {totals}",
            self.turnovers(&format!("{PERIOD} IS NOT NULL")),
            self.insert_recorders("true")
        );
        run(tx, fill).await.map(drop)
    }

    /// Returns SQL for the first of them.
    async fn sum_changed_months(
        &self,
        tx: &mut PgConnection,
        since: DateTime<Utc>,
    ) -> Result<Option<String>> {
        let (since, Self { totals, recorders, .. }) = (timestamptz(since), self);
        let months = self.months(tx, &self.changed_months(&since)).await?;
        for month in &months {
            let turnovers =
                self.turnovers(&format!("{PERIOD} >= {month} AND {PERIOD} < {month} + interval '1 month'"));
            run(tx, format!("DELETE FROM {totals} WHERE NOT is_balance AND month = {month}; INSERT INTO {totals} {turnovers}")).await?;
        }
        let changed = self.changed_recorders(&since);
        let insert = self.insert_recorders(&format!("t.{} = {changed}", ident(&self.register.recorder)));
        run(tx, format!("DELETE FROM {recorders} WHERE recorder = {changed}; {insert}")).await?;
        Ok(months.into_iter().next())
    }

    /// From this month on, each month's balances are those of the month before plus its turnovers.
    async fn sum_balances(&self, tx: &mut PgConnection, first: &str) -> Result<()> {
        let Self { register, totals, .. } = self;
        run(tx, format!("DELETE FROM {totals} WHERE is_balance AND month >= {first}")).await?;
        for month in self
            .months(
                tx,
                &format!("SELECT DISTINCT month FROM {totals} WHERE NOT is_balance AND month >= {first}"),
            )
            .await?
        {
            let own = sums::totals_where(register, totals, &format!("NOT is_balance AND month = {month}"));
            let rows = vec![sums::balances_before(register, totals, &month), own];
            let summands = with_values(rows, |amount| vec![amount.net.clone(), "0::numeric".to_owned()]);
            let balances = sums::grouped(register, &summands, None, false);
            run(tx, format!("INSERT INTO {totals} SELECT true, {month}, * FROM ({balances}) g")).await?;
        }
        Ok(())
    }

    /// In order, as SQL constants.
    async fn months(&self, tx: &mut PgConnection, query: &str) -> Result<Vec<String>> {
        let query =
            AssertSqlSafe(format!("SELECT month FROM ({query}) months WHERE month IS NOT NULL ORDER BY 1"));
        let months: Vec<NaiveDateTime> = sqlx::query_scalar(query).persistent(false).fetch_all(tx).await?;
        Ok(months.iter().map(|month| format!("'{month}'::timestamp")).collect())
    }
}
