//! Keeps the structure of a target table equal to that of its source. A table that another tool made is taken over.

use sqlx::PgConnection;

use super::layout::{CopyLayout, short_hash};
use super::start::TargetState;
use super::state::StateTables;
use super::types::Field;
use crate::error::{Error, ErrorKind, Result};
use crate::model::quote::{ident, literal};
use crate::model::{
    COMMON_SERVICE_COLUMNS, INSERTED_ON, IS_DELETED, MERGED_ON, MESSAGE_NO, Table, with_suffix,
};
use crate::postgres::{Database, run};
use crate::warehouse::schema::catalog::{self, StoredTable};
use crate::warehouse::schema::ddl::{self, Altered};
use crate::warehouse::schema::{Alteration, SchemaChange, publication};
use crate::warehouse::{history, names};

/// The target table as it is in the warehouse, and the features of that database.
pub struct TargetTable<'a> {
    pub db: &'a Database,
    pub layout: &'a CopyLayout,
    pub relation: String,
    /// Without the columns in `foreign`.
    pub existing: Option<StoredTable>,
    /// Columns that have the names of our service columns, in a table that we have not taken over yet.
    foreign: Vec<&'static str>,
    /// TimescaleDB's schema, where the table is to be a hypertable.
    timescale: Option<String>,
    /// ICU's collations, which know the case of every letter whatever the database's locale.
    has_icu: bool,
    /// Whether the database's own locale knows the case of letters beyond ASCII.
    knows_case: bool,
}

/// Whether its names are stored. A target that was renamed or moved here is known by the comment that we gave it.
async fn is_ours(db: &Database, conn: &mut PgConnection, Table { name, origin, .. }: &Table) -> Result<bool> {
    let comment = sqlx::query_scalar("SELECT obj_description($1::text::regclass, 'pg_class')");
    let comment: Option<String> = comment.bind(db.relation(name)).fetch_one(&mut *conn).await?;
    Ok(comment.as_ref() == Some(origin) || names::is_replicated(conn, db.schema(), name).await?)
}

async fn read_table(db: &Database, conn: &mut PgConnection, name: &str) -> Result<Option<StoredTable>> {
    Ok(catalog::read(conn, db.schema(), &[name]).await?.remove(name))
}

async fn refuse_mart(db: &Database, conn: &mut PgConnection, name: &str) -> Result<()> {
    // `doctor` can run before the service tables are made.
    if !read_table(db, conn, "handlers_1c")
        .await?
        .is_some_and(|table| table.columns.contains_key("writes_to"))
    {
        return Ok(());
    }
    let writer = sqlx::query_scalar("SELECT name FROM handlers_1c WHERE $1 = ANY(writes_to) ORDER BY name");
    let writer: Option<String> = writer.bind(name).fetch_optional(conn).await?;
    let Some(writer) = writer else { return Ok(()) };
    let message = format!("the handler {writer} writes {}: set another target_table", db.relation(name));
    Err(Error::new(ErrorKind::SchemaBlocked, message))
}

impl<'a> TargetTable<'a> {
    /// Changes nothing.
    pub async fn inspect(db: &'a Database, conn: &mut PgConnection, layout: &'a CopyLayout) -> Result<Self> {
        let (name, relation) = (layout.table.name.as_str(), db.relation(&layout.table.name));
        let (mut existing, mut foreign) = (read_table(db, conn, name).await?, Vec::new());
        if let Some(existing) = &mut existing {
            if !existing.is_table || existing.columns.contains_key(MESSAGE_NO) {
                let message =
                    format!("{relation} is a table from 1C, or is not a table: set another target_table");
                return Err(Error::new(ErrorKind::SchemaBlocked, message));
            }
            if !is_ours(db, conn, &layout.table).await? {
                refuse_mart(db, conn, name).await?;
                let is_flag = |name, ty: &String| name == IS_DELETED && ty == "boolean";
                foreign.extend([MERGED_ON, INSERTED_ON, IS_DELETED]);
                foreign.retain(|name| existing.columns.get(*name).is_some_and(|ty| !is_flag(*name, ty)));
                existing.columns.retain(|name, _| !foreign.contains(&name.as_str()));
            }
        }
        let features = sqlx::query_as::<_, (Option<String>, bool, bool)>(
            "SELECT (SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'timescaledb'),
                    EXISTS (SELECT FROM pg_collation WHERE collname = 'und-x-icu'), lower('Я') = 'я'",
        );
        let (timescale, has_icu, knows_case) = features.fetch_one(conn).await?;
        if layout.partitioned_by.is_some() && timescale.is_none() {
            return Err(Error::refused(
                "timescale is on, but the warehouse has no TimescaleDB: run CREATE EXTENSION timescaledb in it, or set timescale to false",
            ));
        }
        Ok(Self { db, layout, relation, existing, foreign, timescale, has_icu, knows_case })
    }

    fn service_columns(&self) -> &'static [(&'static str, &'static str)] {
        &COMMON_SERVICE_COLUMNS[..if self.layout.soft_delete { 3 } else { 2 }]
    }

    /// The flag stays when `soft_delete` is turned off, because no column is ever dropped.
    pub fn has_flag(&self) -> bool {
        self.layout.soft_delete
            || self.existing.as_ref().is_some_and(|existing| existing.columns.contains_key(IS_DELETED))
    }

    /// The key as SQL Server compares it: without trailing spaces, and usually without case.
    pub fn source_key(&self, prefix: &str) -> String {
        let folded = |(field, name): (&Field, &str)| {
            let (column, collation) =
                (format!("{prefix}{}", ident(name)), field.collation.as_deref().unwrap_or_default());
            let has_dotless_i = collation.starts_with("Turkish") || collation.starts_with("Azeri");
            let locale = if has_dotless_i { "tr-x-icu" } else { "und-x-icu" };
            match (field.kind.is_string(), field.ignores_case()) {
                (false, _) => column,
                (true, true) if self.has_icu => format!("lower(rtrim({column}) COLLATE \"{locale}\")"),
                (true, true) if !has_dotless_i && self.knows_case => format!("lower(rtrim({column}))"),
                (true, true) if !has_dotless_i => {
                    let capitals: String = ('Ѐ'..='Я').chain(['Ґ']).chain('À'..='Þ').collect();
                    format!("translate(lower(rtrim({column})), '{capitals}', '{}')", capitals.to_lowercase())
                }
                (true, _) => format!("rtrim({column})"),
            }
        };
        self.layout.key_fields().zip(self.layout.key_names()).map(folded).collect::<Vec<_>>().join(", ")
    }

    /// The table of a first load, in that load's transaction.
    pub async fn create_bare(&self, tx: &mut PgConnection) -> Result<()> {
        ddl::create_bare(self.db, tx, &self.layout.table, self.service_columns()).await?;
        self.partition(tx).await?;
        self.keep_history(tx).await
    }

    pub async fn keep_history(&self, conn: &mut PgConnection) -> Result<()> {
        let Table { origin, name, .. } = &self.layout.table;
        if !self.db.settings().history.has(origin, name) {
            return Ok(());
        }
        let mut names = names::of_target(conn, name).await?;
        let excluded: Vec<_> =
            self.layout.excluded.iter().map(|column| names.verbatim_name(column)).collect();
        history::keep(self.db, conn, name, Some(&excluded)).await
    }

    pub async fn index(&self, tx: &mut PgConnection) -> Result<()> {
        ddl::index(self.db, tx, &self.layout.table).await?;
        self.index_source_key(tx).await
    }

    async fn blocked_by_publication(&self, conn: &mut PgConnection) -> Result<Vec<String>> {
        // Older versions of TimescaleDB refuse a replica identity, so it is set only where it is needed.
        if self.layout.partitioned_by.is_some()
            && run(conn, "SELECT FROM pg_publication".to_owned()).await? == 0
        {
            return Ok(Vec::new());
        }
        publication::blocked(conn, &self.relation).await
    }

    /// Lets a table that has no key be changed under a publication. Returns what it altered.
    pub async fn allow_publication(&self, tx: &mut PgConnection) -> Result<Vec<String>> {
        let blocked = self.blocked_by_publication(tx).await?;
        publication::set_identity(tx, &blocked, "FULL").await.map(|()| blocked)
    }

    /// Alters an existing table in one short transaction, which also requests the load that fills new columns.
    pub async fn fit(&self, conn: &mut PgConnection, tables: &StateTables) -> Result<TargetState> {
        let Some(existing) = &self.existing else { return Ok(TargetState::Absent) };
        let table = &self.layout.table;
        let alteration = Alteration::of(table, existing, self.service_columns());
        let altered = if alteration.is_empty() { Vec::new() } else { vec![table.name.as_str()] };
        let (needs_index, former_indexes) = self.key_indexes(conn).await?;
        if !alteration.is_empty()
            || needs_index
            || !former_indexes.is_empty()
            || self.needs_partitions(conn).await?
            || !self.blocked_by_publication(conn).await?.is_empty()
        {
            // A column's default fills the old rows, and that writes no journal entries.
            let needs_load = !alteration.added.is_empty() || !alteration.retyped.is_empty();
            let mut change = SchemaChange::begin(self.db, conn, &table.name).await?;
            change.lock(&[&table.name]).await?;
            let tx = &mut *change.tx;
            // The stored names mark the table as ours, so they commit with the take-over.
            names::keep_of_target(tx, table).await?;
            for index in former_indexes {
                run(tx, format!("DROP INDEX {}", self.db.relation(&index))).await?;
            }
            self.alter(tx, existing.clone(), alteration).await?;
            if self.needs_partitions(tx).await? {
                self.partition(tx).await?;
            }
            if needs_index {
                self.index_source_key(tx).await?;
            }
            self.allow_publication(tx).await?;
            if needs_load {
                tables.request_load(tx, &table.name).await?;
            }
            change.commit(&altered).await?;
        }
        let rows = run(conn, format!("SELECT FROM {} LIMIT 1", self.relation)).await?;
        Ok(if rows == 0 { TargetState::Empty } else { TargetState::HasRows })
    }

    async fn alter(
        &self,
        tx: &mut PgConnection,
        mut existing: StoredTable,
        mut alteration: Alteration<'_>,
    ) -> Result<()> {
        let table = &self.layout.table;
        if !existing.columns.contains_key(MERGED_ON) {
            tracing::info!("taking over the table {}", self.relation);
        }
        self.rename_foreign_columns(tx, &mut existing).await?;
        if alteration.rekeyed && table.key_names().iter().all(|name| existing.columns.contains_key(*name)) {
            self.rekey(tx, &existing).await?;
            alteration.rekeyed = false;
        }
        existing.key_constraint =
            read_table(self.db, tx, &table.name).await?.and_then(|now| now.key_constraint);
        match ddl::alter(self.db, tx, table, &existing, &alteration).await? {
            Altered::TooWide(reason) => Err(Error::refused(reason)),
            Altered::Kept | Altered::NeedsLoad => Ok(()),
        }
    }

    /// Our stamps would overwrite their values.
    async fn rename_foreign_columns(&self, tx: &mut PgConnection, existing: &mut StoredTable) -> Result<()> {
        let (relation, suffix) = (&self.relation, ddl::set_aside_suffix());
        for name in &self.foreign {
            let kept = with_suffix(name, &suffix);
            tracing::warn!("{relation} has a column {name} that is not Pritok's: it is renamed to {kept}");
            run(tx, format!("ALTER TABLE {relation} RENAME {name} TO {kept}")).await?;
            if let Some(column) = existing.key.iter_mut().find(|column| column == name) {
                *column = kept;
            } else {
                // New rows have no value for it.
                run(tx, format!("ALTER TABLE {relation} ALTER {kept} DROP NOT NULL")).await?;
            }
        }
        Ok(())
    }

    /// The rows stay where they are, so a wrong key loses no data.
    async fn rekey(&self, tx: &mut PgConnection, existing: &StoredTable) -> Result<()> {
        let table = &self.layout.table;
        let time = self.layout.partitioned_by.map(|at| table.columns[at].name.as_str());
        let kept: Vec<_> = table.key_names().into_iter().chain(time).collect();
        let mut statements = ddl::drop_key(&self.relation, existing, &kept);
        statements.extend(ddl::primary_key(&self.relation, table));
        match run(tx, statements.join(";\n")).await {
            Err(error) if error.kind() == ErrorKind::DatabaseRejected => Err(Error::refused(format!(
                "the rows of {} do not fit the key ({}): {error}. Correct primary_key_json, or empty the table so that Pritok loads it again",
                self.relation,
                table.key_names().join(", ")
            )).caused_by(error)),
            outcome => outcome.map(drop),
        }
    }

    async fn needs_partitions(&self, conn: &mut PgConnection) -> Result<bool> {
        if self.layout.partitioned_by.is_none() {
            return Ok(false);
        }
        let listed = sqlx::query(
            "SELECT FROM timescaledb_information.hypertables WHERE hypertable_schema = $1 AND hypertable_name = $2",
        );
        Ok(listed.bind(self.db.schema()).bind(&self.layout.table.name).fetch_optional(conn).await?.is_none())
    }

    async fn partition(&self, tx: &mut PgConnection) -> Result<()> {
        let Some((at, schema)) = self.layout.partitioned_by.zip(self.timescale.as_ref()) else {
            return Ok(());
        };
        let (table, time) = (literal(&self.relation), literal(&self.layout.table.columns[at].name));
        let create = format!("create_hypertable({table}::regclass, {time}::name, migrate_data => true)");
        run(tx, format!("SELECT {schema}.{create}")).await.map(drop)
    }

    /// The name prefix of the index that finds rows by [`Self::source_key`], where the primary key cannot.
    fn source_key_index(&self) -> Option<String> {
        let is_needed =
            self.layout.journal.is_some() && self.layout.key_fields().any(|field| field.kind.is_string());
        is_needed.then(|| format!("pritok_key_{}", short_hash(&self.source_key(""))))
    }

    /// Whether that index is missing, and the indexes that are left from earlier keys.
    async fn key_indexes(&self, conn: &mut PgConnection) -> Result<(bool, Vec<String>)> {
        let all = sqlx::query_scalar(
            "SELECT relname::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid
             WHERE indrelid = $1::text::regclass AND relname ~ '^pritok_key_[0-9a-f]{24}_'",
        );
        let (all, wanted): (Vec<String>, _) =
            (all.bind(&self.relation).fetch_all(conn).await?, self.source_key_index());
        let is_wanted = |name: &String| wanted.as_ref().is_some_and(|wanted| name.starts_with(wanted));
        let (current, former): (Vec<_>, _) = all.into_iter().partition(is_wanted);
        Ok((wanted.is_some() && current.is_empty(), former))
    }

    async fn index_source_key(&self, tx: &mut PgConnection) -> Result<()> {
        let Some(stem) = self.source_key_index() else { return Ok(()) };
        // A target that was renamed keeps its index, so the name must be new in the schema.
        let name = format!("{stem}_{:08x}", fastrand::u32(..));
        run(tx, format!("CREATE INDEX {name} ON {} ({})", self.relation, self.source_key(""))).await.map(drop)
    }
}
