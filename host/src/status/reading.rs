//! The queries behind the status.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use super::backlog;
use super::report::{
    DataState, DataStatus, ExchangeStatus, LoadState, ObjectStatus, SqlServerTable, Status, is_stale,
};
use crate::config::{Settings, SqlServerSettings};
use crate::error::Result;
use crate::handlers;
use crate::jobs::{HeldLeases, JobKind};
use crate::postgres::{Database, Lock, blocking, locks, rows};
use crate::sources::onec::state::nodes::NodeRecord;
use crate::sources::sqlserver;

const JOBS: &str = "SELECT current_schema() AS schema, * FROM pritok_jobs ORDER BY kind, name";

const SOURCES: &str = "
    SELECT current_schema() AS schema, plan, node, received_no, caught_up_at, last.*,
           CASE WHEN node NOT IN (TABLE pritok_accepted_nodes) THEN taken_at_no END AS taken_at_no,
           round(extract(epoch FROM clock_timestamp() - caught_up_at), 3) AS age_seconds
    FROM pritok_nodes
         LEFT JOIN LATERAL (
             SELECT finished_at AS last_package_at, extract(epoch FROM finished_at - started_at) AS last_package_seconds
             FROM (SELECT * FROM replicator_1c_log ORDER BY started_at DESC LIMIT 2000) recent
             WHERE exchange = plan AND type = 'changes' AND finished_at IS NOT NULL
             ORDER BY started_at DESC LIMIT 1) last ON true
    ORDER BY plan, node";

const TARGETS: &str = "
    SELECT name, CASE WHEN reason IS NULL THEN 'complete' ELSE 'in_doubt' END AS state, reason AS doubt, found_equal_at
    FROM pritok_targets LEFT JOIN pritok_damage d ON (d.source, table_name) = ('sqlserver', name)";

const QUARANTINE: &str = "
    SELECT current_schema() AS schema, waiting.*, reason AS last_reason
    FROM (SELECT object, count(*) AS entries, min(quarantined_at) AS oldest_at, max(id) AS last_id
          FROM pritok_quarantine WHERE resolved_at IS NULL GROUP BY object) waiting
         JOIN pritok_quarantine ON id = last_id
    ORDER BY waiting.object";

pub async fn add(status: &mut Status, db: &Database, expects_views: bool) -> Result<()> {
    status.at = sqlx::query_scalar("SELECT now()").fetch_one(db.pool()).await?;
    let held = HeldLeases::read(db).await?;
    status.jobs.extend(rows(db, JOBS).await?);
    for mut source in rows::<ExchangeStatus>(db, SOURCES).await? {
        source.has_reader = held.contains(Lock::Node(&source.lock_name()));
        source.add_health(status);
        status.sources.push(source);
    }
    for mut object in rows::<ObjectStatus>(db, include_str!("objects.sql")).await? {
        if object.load != LoadState::Failed && held.contains(Lock::Load(&object.object)) {
            object.load = LoadState::Loading;
        }
        status.objects.push(object);
    }
    for mut handler in handlers::control::list(db).await? {
        if let Some(job) = status.health_of(db.schema(), JobKind::Handler, &handler.name) {
            (handler.last_error, handler.failure_count) = (job.error.clone(), job.failures);
        }
        status.handlers.push(handler);
    }
    status.backlogs.extend(backlog::read(db, &held, expects_views).await?);
    status.quarantine.extend(rows(db, QUARANTINE).await?);
    if locks::is_held(db, Lock::LoadQueue).await? {
        status.with_loader.insert(db.schema().to_owned());
    }
    status.lock_waits = blocking::waits(&mut *db.pool().acquire().await?).await?;
    status.schemas.push(db.schema().to_owned());
    Ok(())
}

pub async fn add_tables(status: &mut Status, db: &Database, source: &SqlServerSettings) -> Result<()> {
    let has_reader = locks::is_held(db, Lock::Source(&source.state_schema)).await?;
    #[derive(serde::Deserialize)]
    struct Target {
        name: String,
        #[serde(flatten)]
        data: DataStatus,
    }
    let targets = rows::<Target>(db, TARGETS).await?;
    let targets: HashMap<_, _> = targets.into_iter().map(|target| (target.name, target.data)).collect();
    for mut state in sqlserver::tables(db, source).await? {
        // Without a record, the error is that of the tool that ran the table before.
        let job = status.health_of(db.schema(), JobKind::Table, &state.target_table);
        state.error = job.map_or(state.error, |job| job.error.clone());
        let seconds = |from: DateTime<Utc>, to: DateTime<Utc>| (to - from).as_seconds_f64().max(0.0);
        let age_seconds = state.last_success_at.map(|last| seconds(last, status.at));
        let interval = state.last_success_at.zip(state.due_at).map_or(0.0, |(last, due)| seconds(last, due));
        let is_stale = state.enabled && is_stale(age_seconds, interval);
        let mut data = targets.get(&state.target_table).cloned().unwrap_or_default();
        // An older version recorded no target.
        if data.state == DataState::NeverLoaded && state.last_success_at.is_some() {
            data.state = DataState::Complete;
        } else if data.state == DataState::NeverLoaded && state.enabled {
            data.state = DataState::Loading;
        }
        let (schema, source) = (db.schema().to_owned(), source.address.label());
        status.tables.push(SqlServerTable { schema, source, has_reader, age_seconds, is_stale, data, state });
    }
    Ok(())
}

/// Adds the nodes that the settings name and that have never been read.
pub fn add_configured(status: &mut Status, settings: &Settings, default_schema: &str) {
    for exchange in &settings.exchanges {
        let Some(NodeRecord { plan, node }) = NodeRecord::of(exchange) else { continue };
        let schema = exchange.database.schema.as_deref().unwrap_or(default_schema).to_owned();
        let mut source = ExchangeStatus { schema, plan, node, ..ExchangeStatus::default() };
        if !status.sources.iter().any(|known| (&known.schema, known.node) == (&source.schema, node)) {
            source.add_health(status);
            status.sources.push(source);
        }
    }
}

impl ExchangeStatus {
    fn lock_name(&self) -> String {
        NodeRecord { plan: self.plan.clone(), node: self.node }.lock_name()
    }

    fn add_health(&mut self, status: &Status) {
        let job = status.health_of(&self.schema, JobKind::Exchange, &self.lock_name());
        self.is_stale = is_stale(self.age_seconds, job.and_then(|job| job.interval).unwrap_or(60.0));
        self.error = job.and_then(|job| job.error.clone());
        self.failing_since = job.and_then(|job| job.failing_since);
    }
}
