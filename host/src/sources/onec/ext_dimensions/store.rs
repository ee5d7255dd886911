//! The table of a register's sub-conto, with a row for each recorder, line, side and kind.

use std::collections::HashSet;
use std::slice;
use std::sync::Arc;

use chrono::NaiveDateTime;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use uuid::Uuid;

use crate::error::Result;
use crate::model::quote::{NO_GUID, ident, idents, literal};
use crate::model::{
    COMMON_SERVICE_COLUMNS, Column, ColumnType, EXT_DIMENSIONS, IS_DELETED, MERGED_ON, Object, Role, Table,
};
use crate::postgres::{Database, run};
use crate::sources::onec::metadata::Metadata;
use crate::warehouse::indexes::{self, WantedIndex};
use crate::warehouse::schema::{SchemaChange, catalog, ddl};
use crate::warehouse::staging::{self, STAGING};
use crate::warehouse::{
    AbsentRows, MergeInput, Signal, StagedMerge, WriteTransaction, damage, names, priority,
};

/// The first five are the key.
const COLUMNS: [(&str, ColumnType); 10] = [
    ("Recorder", ColumnType::Uuid),
    ("Recorder_Type", ColumnType::Text),
    ("LineNumber", ColumnType::BigInt),
    ("Side", ColumnType::Text),
    ("Kind_Key", ColumnType::Uuid),
    ("Slot", ColumnType::SmallInt),
    ("Value", ColumnType::Text),
    ("Value_Type", ColumnType::Text),
    ("Value_Guid", ColumnType::Uuid),
    ("RowMergedOn", ColumnType::Other("timestamp with time zone")),
];

pub struct Recorder {
    pub queue_ids: Vec<i64>,
    pub id: Uuid,
    /// Empty in a register that has only one type of recorder.
    pub ty: String,
    /// The first and the last moment of its entries. `None` if it has none.
    pub period: Option<(NaiveDateTime, NaiveDateTime)>,
    pub lines: i64,
}

impl Recorder {
    /// `None` for a type that 1C does not publish.
    pub fn filter(&self) -> Option<String> {
        match self.ty.as_str() {
            "" => Some(format!("Recorder_Key eq guid'{}'", self.id)),
            ty if ty.contains(['.', '\'']) => None,
            ty => Some(format!("Recorder eq cast(guid'{}','{ty}')", self.id)),
        }
    }
}

pub struct RegisterTables<'a> {
    pub db: &'a Database,
    pub origin: String,
    /// With only the columns that the stored table has.
    pub register: Table,
    ext: Table,
    slots: usize,
    /// What is taken from a reply.
    pub properties: Arc<HashSet<String>>,
}

impl<'a> RegisterTables<'a> {
    /// `None` while the register has no table that fits `$metadata`, and for one that is excluded.
    pub async fn find(
        db: &'a Database,
        conn: &mut PgConnection,
        metadata: &Metadata,
        origin: &str,
    ) -> Result<Option<Self>> {
        let (Ok(mut layout), Some((_, meaning))) =
            (metadata.layout(origin), metadata.meanings_of(origin).pop())
        else {
            return Ok(None);
        };
        names::look_up(conn, slice::from_mut(&mut layout.object)).await?;
        let mut register = layout.object.tables.swap_remove(0);
        let stored = catalog::read(conn, db.schema(), &[&register.name])
            .await?
            .remove(&register.name)
            .unwrap_or_default();
        if !register.group().iter().all(|column| stored.key.contains(&column.name)) {
            return Ok(None);
        }
        register.columns.retain(|column| stored.columns.contains_key(&column.name));

        let column = |(name, ty): (&str, _)| Column {
            origin: name.to_owned(),
            name: name.to_owned(),
            ty,
            role: Role::Data,
        };
        let name = format!("{origin}{EXT_DIMENSIONS}");
        let ext = Table {
            origin: name.clone(),
            name: name.clone(),
            columns: COLUMNS.map(column).into(),
            key: (0..5).collect(),
            group_len: 2,
        };
        let mut object = Object { name, tables: vec![ext] };
        names::assign(db, conn, slice::from_mut(&mut object)).await?;
        let (ext, slots) = (object.tables.swap_remove(0), meaning.ext_dimension_slots);
        let mut tables =
            Self { db, origin: origin.to_owned(), register, ext, slots, properties: Arc::default() };
        let standard =
            ["Recorder", "Recorder_Key", "Recorder_Type", "LineNumber", "Active"].map(str::to_owned);
        let of_slots = tables.slots().into_iter().flat_map(|(.., properties)| properties);
        tables.properties = Arc::new(
            tables.compared().map(|column| column.origin.clone()).chain(standard).chain(of_slots).collect(),
        );
        Ok(Some(tables))
    }

    pub fn register_relation(&self) -> String {
        self.db.relation(&self.register.name)
    }

    /// SQL for the GUID and the type of the recorder of the row `t`.
    pub fn recorder_columns(&self) -> &'static str {
        if self.register.group_len == 1 {
            r#"t."Recorder_Key", ''::text"#
        } else {
            r#"t."Recorder", t."Recorder_Type"::text"#
        }
    }

    fn is_one_sided(&self) -> bool {
        self.register.columns.iter().any(|column| column.origin == "RecordType")
    }

    pub fn first_account(&self) -> &'static str {
        if self.is_one_sided() { "Account_Key" } else { "AccountDr_Key" }
    }

    /// The columns that must be the same in the stored entry and in the reply.
    fn compared(&self) -> impl Iterator<Item = &Column> {
        let standard = ["Period", "RecordType", "Account_Key", "AccountDr_Key", "AccountCr_Key"];
        self.register
            .columns
            .iter()
            .filter(move |column| column.role == Role::Resource || standard.contains(&column.origin.as_str()))
    }

    /// SQL for the side, the slot, and the properties with the kind, the value and its type.
    fn slots(&self) -> Vec<(String, usize, [String; 3])> {
        let sides: &[&str] = if self.is_one_sided() { &[""] } else { &["Dr", "Cr"] };
        let slot = |side: &str, slot| {
            let sql = if side.is_empty() {
                "CASE data ->> 'RecordType' WHEN 'Debit' THEN 'Dr' ELSE 'Cr' END".to_owned()
            } else {
                literal(side)
            };
            let value = format!("ExtDimension{side}{slot}");
            (sql, slot, [format!("ExtDimensionType{side}{slot}_Key"), value.clone(), value + "_Type"])
        };
        sides.iter().flat_map(|side| (1..=self.slots).map(move |at| slot(side, at))).collect()
    }

    pub async fn index_period(&self) -> Result<()> {
        let index = WantedIndex {
            schema: self.db.schema(),
            table: &self.register.name,
            columns: &["Period".to_owned()],
        };
        indexes::build(self.db, "sub-conto", &[index]).await
    }

    /// Creates the table if it is missing. After that, or after a `TRUNCATE`, all recorders are read again.
    pub async fn repair(&self, conn: &mut PgConnection) -> Result<()> {
        let (db, relation) = (self.db, self.db.relation(&self.ext.name));
        let state = sqlx::query_as(
            "SELECT to_regclass($1) IS NOT NULL, EXISTS (SELECT FROM pritok_table_doubts WHERE table_name = $2)",
        );
        let (exists, is_emptied): (bool, bool) =
            state.bind(&relation).bind(&self.ext.name).fetch_one(&mut *conn).await?;
        if exists && !is_emptied {
            return Ok(());
        }
        let mut change = SchemaChange::begin(db, conn, &self.ext.origin).await?;
        let tx = &mut *change.tx;
        if !exists {
            ddl::create_bare(db, tx, &self.ext, &COMMON_SERVICE_COLUMNS).await?;
            ddl::index(db, tx, &self.ext).await?;
            // With it, PostgreSQL leaves out the join of a sub-conto that a query does not use. A deleted row has no slot.
            run(tx, format!(r#"ALTER TABLE {relation} ADD UNIQUE ("Recorder", "Recorder_Type", "LineNumber", "Side", "Slot")"#)).await?;
        }
        damage::take_doubts(tx, slice::from_ref(&self.ext.name)).await?;
        let ask = sqlx::query(
            "INSERT INTO pritok_followed_keys (object, key) SELECT object, '{}' FROM pritok_followed_objects WHERE object = $1",
        );
        ask.bind(&self.origin).execute(tx).await?;
        change.commit(&[&self.ext.name]).await
    }

    pub async fn has_more_lines(
        &self,
        conn: &mut PgConnection,
        period: (NaiveDateTime, NaiveDateTime),
        lines: i64,
    ) -> Result<bool> {
        let more = format!(
            r#"SELECT FROM {} WHERE "Period" BETWEEN $1 AND $2 ORDER BY "Period" OFFSET $3 LIMIT 1"#,
            self.register_relation()
        );
        let more =
            sqlx::query(AssertSqlSafe(more)).bind(period.0).bind(period.1).bind(lines).persistent(false);
        Ok(more.fetch_optional(conn).await?.is_some())
    }

    pub async fn moments_and_accounts(
        &self,
        conn: &mut PgConnection,
        recorder: &Recorder,
    ) -> Result<Vec<(NaiveDateTime, Option<Uuid>)>> {
        let pairs = format!(
            r#"SELECT DISTINCT "Period", {} FROM {} t WHERE ({}) = ($1, $2) AND {IS_DELETED} IS NOT TRUE"#,
            ident(self.first_account()),
            self.register_relation(),
            self.recorder_columns()
        );
        Ok(sqlx::query_as(AssertSqlSafe(pairs))
            .bind(recorder.id)
            .bind(&recorder.ty)
            .persistent(false)
            .fetch_all(conn)
            .await?)
    }

    /// They are read again after a time that doubles with each attempt.
    pub async fn postpone(&self, conn: &mut PgConnection, queue_ids: &[i64]) -> Result<()> {
        let postpone = sqlx::query(
            "UPDATE pritok_followed_keys SET attempts = attempts + 1, retry_at = now() + interval '2 seconds' * 2 ^ least(attempts, 11)
             WHERE object = $1 AND id = ANY($2)",
        );
        postpone.bind(&self.origin).bind(queue_ids).execute(conn).await?;
        Ok(())
    }

    /// Stores the sub-conto in `pritok_reply` of those recorders whose entries there are the stored ones. The others were
    /// posted again between the two reads, and are postponed.
    pub async fn store(&self, conn: &mut PgConnection, recorders: &[Recorder]) -> Result<()> {
        let (db, name, target) = (self.db, self.ext.name.as_str(), self.db.relation(&self.ext.name));
        let mut tx = conn.begin().await?;
        priority::mark_low_priority(db, &mut tx).await?;
        let (ids, types): (Vec<_>, Vec<_>) = recorders.iter().map(|one| (one.id, &one.ty)).unzip();
        sqlx::query(AssertSqlSafe(self.pair_lines()))
            .bind(ids)
            .bind(types)
            .persistent(false)
            .execute(&mut *tx)
            .await?;
        let differing =
            sqlx::query_scalar("SELECT DISTINCT place FROM pritok_lines WHERE NOT is_same").persistent(false);
        let differing: HashSet<i64> = differing.fetch_all(&mut *tx).await?.into_iter().collect();
        let (postponed, done): (Vec<_>, Vec<_>) =
            (1..).zip(recorders).partition(|(place, _)| differing.contains(place));

        staging::create(&mut tx, &self.ext).await?;
        let key = self.ext.key_names();
        // Two kinds can change places, and the slots must be unique after each row.
        let free_slots = format!(
            r#"UPDATE {target} t SET "Slot" = NULL FROM {STAGING} s WHERE ({}) = ({}) AND t."Slot" <> s."Slot""#,
            idents("t.", &key),
            idents("s.", &key)
        );
        run(&mut tx, format!("{}; SET LOCAL enable_seqscan = off; {free_slots}", self.stage())).await?;
        let rows =
            Vec::from_iter(done.iter().map(|(_, one)| format!("('{}'::uuid, {})", one.id, literal(&one.ty))));
        let scope = format!(r#"(t."Recorder", t."Recorder_Type") IN (VALUES {})"#, rows.join(", "));
        let merge = StagedMerge {
            target,
            staging: STAGING.to_owned(),
            key,
            compared: [self.ext.value_names(|_| true), vec![IS_DELETED]].concat(),
            absent: (!done.is_empty()).then(|| AbsentRows {
                scope,
                cleared: vec!["Slot"],
                ..AbsentRows::default()
            }),
            ..StagedMerge::default()
        };
        let mut write = WriteTransaction::begin(db, &mut tx, Some("sub-conto"), &[name], &[]).await?;
        write.merge(&mut tx, MergeInput::Staged { table: name, merge: &merge }).await?;
        let queue_ids = |some: &[(i64, &Recorder)]| {
            Vec::from_iter(some.iter().flat_map(|(_, one)| one.queue_ids.iter().copied()))
        };
        let finish = sqlx::query("DELETE FROM pritok_followed_keys WHERE object = $1 AND id = ANY($2)");
        finish.bind(&self.origin).bind(queue_ids(&done)).execute(&mut *tx).await?;
        self.postpone(&mut tx, &queue_ids(&postponed)).await?;
        write.commit(tx, Signal::Change).await
    }

    /// Creates `pritok_lines`, with each line of the recorders `$1` and `$2` that is stored or was sent.
    fn pair_lines(&self) -> String {
        let is_same = self.compared().map(|column| {
            let (stored, sent) =
                (format!("t.{}", ident(&column.name)), format!("(data ->> {})", literal(&column.origin)));
            match column.ty {
                ColumnType::Uuid => {
                    format!("coalesce({stored}, {NO_GUID}) = coalesce({sent}::uuid, {NO_GUID})")
                }
                _ if column.role == Role::Resource => {
                    format!("coalesce({stored}, 0) = coalesce({sent}::numeric, 0)")
                }
                ty => format!("{stored} = {sent}::{}", ty.sql()),
            }
        });
        format!(
            r#"CREATE TEMP TABLE pritok_lines ON COMMIT DROP AS
               WITH asked AS (SELECT * FROM unnest($1::uuid[], $2::text[]) WITH ORDINALITY AS r (pritok_id, pritok_type, place)),
               stored AS (SELECT * FROM asked, LATERAL (
                   SELECT * FROM {} t WHERE ({}) = (pritok_id, pritok_type) AND {IS_DELETED} IS NOT TRUE OFFSET 0) t),
               sent AS (SELECT DISTINCT place, (data ->> 'LineNumber')::bigint AS "LineNumber", data FROM pritok_reply JOIN asked
                        ON pritok_id = coalesce(data ->> 'Recorder', data ->> 'Recorder_Key')::uuid
                           AND pritok_type = regexp_replace(coalesce(data ->> 'Recorder_Type', ''), '^StandardODATA\.', '')
                        WHERE data ->> 'Active' IS DISTINCT FROM 'false')
               SELECT place, pritok_id, pritok_type, "LineNumber", t.{MERGED_ON}, data,
                      (t.{MERGED_ON} IS NOT NULL AND data IS NOT NULL AND {}) IS TRUE AS is_same
               FROM stored t FULL JOIN sent USING (place, "LineNumber")"#,
            self.register_relation(),
            self.recorder_columns(),
            Vec::from_iter(is_same.chain(["true".to_owned()])).join(" AND ")
        )
    }

    /// The values are stored as those of a composite field are.
    fn stage(&self) -> String {
        let slots = self.slots().into_iter().map(|(side, slot, properties)| {
            format!(
                "({side}, {slot}, {})",
                properties.map(|property| format!("data ->> {}", literal(&property))).join(", ")
            )
        });
        let slots = Vec::from_iter(slots.chain(["(NULL, NULL, NULL, NULL, NULL)".to_owned()])).join(", ");
        format!(
            r#"INSERT INTO {STAGING} ({})
               SELECT DISTINCT ON (1, 2, 3, 4, 5) pritok_id, pritok_type, "LineNumber", side, kind::uuid, slot::smallint,
                      CASE WHEN type <> 'StandardODATA.Undefined' AND (type LIKE 'Edm.%' OR value <> {NO_GUID}) THEN value END,
                      regexp_replace(type, '^(StandardODATA|Edm)\.', ''),
                      CASE WHEN type NOT LIKE 'Edm.%' AND value ~ '^[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}$'
                           THEN nullif(value, {NO_GUID})::uuid END,
                      {MERGED_ON}
               FROM pritok_lines, LATERAL (VALUES {slots}) slots (side, slot, kind, value, type)
               WHERE kind <> {NO_GUID} AND place NOT IN (SELECT place FROM pritok_lines WHERE NOT is_same)
               ORDER BY 1, 2, 3, 4, 5, 6"#,
            idents("", COLUMNS.map(|(name, _)| name))
        )
    }
}
