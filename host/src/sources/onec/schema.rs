//! Making the data tables fit 1C's objects, and requesting the loads that a change needs.

use std::slice;

use sqlx::PgConnection;

use super::metadata::Metadata;
use super::state::doubts::{self, Doubt, Doubted};
use super::state::metadata::newly_widened;
use super::state::objects;
use super::takeover::inherited;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Fields, MERGED_ON, MESSAGE_NO, Object, SERVICE_COLUMNS, Table};
use crate::postgres::{Database, run};
use crate::warehouse::schema::catalog::{self, StoredTable};
use crate::warehouse::schema::ddl::{self, Altered};
use crate::warehouse::schema::{Alteration, SchemaChange};
use crate::warehouse::{history, names, table_names};

pub enum Readiness {
    Ready,
    /// Stored data would be converted or set aside. With an old `$metadata`, that could undo another process's work.
    NeedsFreshMetadata,
    /// These whole numbers are stored as `numeric`, and the objects must say so.
    Widened(Fields),
    Refused {
        object: String,
        reason: String,
    },
}

/// Gives the objects' tables their stored names, and creates or alters them to fit. `is_fresh` says
/// that `$metadata` was read after 1C sent the rows.
pub async fn fit(
    db: &Database,
    conn: &mut PgConnection,
    objects: &mut [Object],
    is_fresh: bool,
) -> Result<Readiness> {
    names::assign(db, conn, objects).await?;
    let stored = catalog::read(conn, db.schema(), &table_names(objects)).await?;
    let needed_change = |table| alteration(table, stored.get(&table.name)?);
    let fits = |table| needed_change(table).is_some_and(|change| change.is_empty());
    for object in objects.iter().filter(|object| !object.tables.iter().all(fits)) {
        let changed = change_tables(db, conn, object, is_fresh).await;
        match changed.map_err(|error| error.during(format!("changing the tables of {}", object.name)))? {
            Readiness::Ready => {}
            not_ready => return Ok(not_ready),
        }
    }
    Ok(Readiness::Ready)
}

/// Call it between [`fit`] and the write.
pub async fn keep_history(
    db: &Database,
    conn: &mut PgConnection,
    objects: &[Object],
    metadata: &Metadata,
) -> Result<()> {
    let listed = &db.settings().history;
    for object in objects.iter().filter(|_| !listed.is_empty()) {
        let is_listed = |table: &&Table| listed.has(&table.origin, &table.name);
        let has_owner = is_listed(&&object.tables[0]);
        for table in object.tables.iter().filter(|table| has_owner || is_listed(table)) {
            let (fields, mut excluded) = (metadata.exclusions.fields_of(&table.origin), Vec::new());
            if !metadata.exclusions.is_empty() {
                let stored = names::of_scope(conn, &table.origin).await?;
                excluded.extend(
                    stored.iter().filter(|(origin, _)| fields.has(origin)).map(|(_, name)| name.to_owned()),
                );
            }
            history::keep(db, conn, &table.name, Some(&excluded)).await?;
        }
    }
    Ok(())
}

/// Gives the tables that an earlier tool made all their declared columns. A change to their data waits until rows arrive.
pub async fn complete_inherited(db: &Database, conn: &mut PgConnection, metadata: &Metadata) -> Result<()> {
    let inherited = inherited::tables(conn).await?;
    if inherited.is_empty() {
        return Ok(());
    }
    let mut tables = names::of_tables(conn).await?;
    for name in metadata.objects().filter(|name| inherited.contains(&tables.name(name))) {
        let Ok(mut layout) = metadata.layout(name) else { continue };
        names::assign(db, conn, slice::from_mut(&mut layout.object)).await?;
        let changed = change_tables(db, conn, &layout.object, false).await;
        changed.map_err(|error| error.during(format!("completing the tables of {name}")))?;
    }
    Ok(())
}

/// `None` if the table's name is taken by something that no replicator made.
fn alteration<'a>(table: &'a Table, stored: &'a StoredTable) -> Option<Alteration<'a>> {
    let alteration = Alteration::of(table, stored, &SERVICE_COLUMNS);
    // Marts and users' own tables have a `merged_on` too. In an older tool's table, the other service columns can be missing.
    let has = |column| stored.columns.contains_key(column);
    (stored.is_table && has(MERGED_ON) && (has(MESSAGE_NO) || !alteration.rekeyed)).then_some(alteration)
}

async fn change_tables(
    db: &Database,
    conn: &mut PgConnection,
    object: &Object,
    is_fresh: bool,
) -> Result<Readiness> {
    let mut change = SchemaChange::begin(db, conn, &object.name).await?;
    let mut altered = Vec::new();
    let readiness = apply(db, &mut change, object, is_fresh, &mut altered).await?;
    match readiness {
        Readiness::Ready => change.commit(&altered).await?,
        _ => change.tx.rollback().await?,
    }
    Ok(readiness)
}

/// Adds to `altered` the tables whose handlers must rebuild.
async fn apply<'a>(
    db: &Database,
    change: &mut SchemaChange<'_>,
    object: &'a Object,
    is_fresh: bool,
    altered: &mut Vec<&'a str>,
) -> Result<Readiness> {
    let widened = newly_widened(&mut change.tx, object).await?;
    if !widened.is_empty() {
        return Ok(Readiness::Widened(widened));
    }
    let stored = catalog::read(&mut change.tx, db.schema(), &table_names(slice::from_ref(object))).await?;
    let differs = |table: &&Table| {
        stored
            .get(&table.name)
            .and_then(|stored| alteration(table, stored))
            .is_some_and(|needed| !needed.is_empty())
    };
    let to_alter: Vec<_> = object.tables.iter().filter(differs).map(|table| table.name.as_str()).collect();
    if !to_alter.is_empty() {
        change.lock(&to_alter).await?;
    }
    let tx = &mut *change.tx;
    let inherited = inherited::take(tx, object).await?;
    let (mut has_new_table, mut needs_load) = (false, false);
    for table in &object.tables {
        let relation = db.relation(&table.name);
        let Some(stored) = stored.get(&table.name) else {
            ddl::create(db, tx, table).await?;
            has_new_table = true;
            continue;
        };
        let alteration = alteration(table, stored).ok_or_else(|| name_is_taken(&relation))?;
        if alteration.is_empty() {
            continue;
        }
        if alteration.touches_data() && !is_fresh {
            return Ok(Readiness::NeedsFreshMetadata);
        }
        match ddl::alter(db, tx, table, stored, &alteration).await? {
            Altered::TooWide(reason) => {
                return Ok(Readiness::Refused { object: object.name.clone(), reason });
            }
            Altered::NeedsLoad => needs_load = true,
            Altered::Kept => {}
        }
        // An earlier tool left out only the columns that were empty, so adding them changes no data.
        let is_inherited = inherited.contains(&table.name);
        if !is_inherited || alteration.touches_data() {
            altered.push(&table.name);
        }
        // In 1C the old rows have a value in a new field: an empty one such as false, or what its update wrote.
        if !is_inherited && !alteration.added.is_empty() {
            needs_load |= run(tx, format!("SELECT FROM {relation} LIMIT 1")).await? > 0;
        }
    }
    for table in object.tables.iter().filter(|table| inherited.contains(&table.name)) {
        inherited::add_comments_and_index(tx, &db.relation(&table.name), table).await?;
    }
    objects::describe(tx, slice::from_ref(object)).await?;
    let name = slice::from_ref(&object.name);
    if needs_load {
        tracing::warn!("{} needs a full load, which is queued", object.name);
        doubts::record(tx, Doubted::Named(name), objects::NEW_FIELD).await?;
    } else if has_new_table {
        // A new table part, or a table dropped by hand: an earlier load did not fill it.
        doubts::record(tx, Doubted::Stored(name), Doubt::Damage("a table did not exist")).await?;
    }
    Ok(Readiness::Ready)
}

fn name_is_taken(relation: &str) -> Error {
    let message =
        format!("{relation} exists and is not a replicated table. Rename it, and replication will continue");
    Error::new(ErrorKind::SchemaBlocked, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_without_service_columns_is_not_altered() {
        let (columns, key) = Default::default();
        let table = Table { origin: "T".into(), name: "T".into(), columns, key, group_len: 0 };
        let mut stored = StoredTable { is_table: true, ..StoredTable::default() };
        assert!(alteration(&table, &stored).is_none());
        stored.columns.insert(MERGED_ON.into(), "timestamptz".into());
        assert!(alteration(&table, &stored).is_some());
    }
}
