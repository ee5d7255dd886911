//! `metadata_objects_1c`: what the base publishes, and which objects await a full load.

use serde_json::json;
use sqlx::PgConnection;

use crate::error::Result;
use crate::model::table::Object;

/// Adds or refreshes a row for each table. Rows are never deleted, and their load state is left
/// alone: an object can drop out of `$metadata` for a moment.
pub async fn describe(conn: &mut PgConnection, objects: &[Object]) -> Result<()> {
    let tables = objects.iter().flat_map(|object| &object.tables).map(|table| {
        let (fields, columns): (Vec<_>, Vec<_>) =
            table.columns.iter().map(|column| (&column.origin, &column.name)).unzip();
        json!({ "origin": table.origin, "name": table.name, "fields": fields, "columns": columns })
    });
    sqlx::query(
        "INSERT INTO metadata_objects_1c AS old
             (object_full_name, object_full_name_en, object_name, object_type, fields, fields_en, merged_on)
         SELECT origin, name, substr(origin, strpos(origin, '_') + 1), split_part(origin, '_', 1), fields, columns,
                clock_timestamp()
         FROM jsonb_to_recordset($1) AS new (origin text, name text, fields jsonb, columns jsonb)
         WHERE NOT EXISTS (
             SELECT FROM metadata_objects_1c
             WHERE (object_full_name, object_full_name_en, fields, fields_en) = (origin, name, new.fields, columns))
         ORDER BY origin
         ON CONFLICT (object_full_name) DO UPDATE
         SET (object_full_name_en, object_name, object_type, fields, fields_en, merged_on) =
             (excluded.object_full_name_en, excluded.object_name, excluded.object_type, excluded.fields,
              excluded.fields_en, excluded.merged_on)",
    )
    .bind(tables.collect::<serde_json::Value>())
    .execute(conn)
    .await?;
    Ok(())
}

/// Notes that a package brought these objects. One that is new to the exchange, and was never
/// loaded, is queued for a full load if `queue` is set: the exchange brings no history.
pub async fn meet(tx: &mut PgConnection, objects: &[Object], queue: bool) -> Result<()> {
    sqlx::query(
        "UPDATE metadata_objects_1c
         SET first_met_at = clock_timestamp(),
             full_load_is_required = full_load_is_required OR ($2 AND last_full_load_dt IS NULL)
         WHERE object_full_name = ANY($1) AND first_met_at IS NULL",
    )
    .bind(objects.iter().map(|object| object.name.as_str()).collect::<Vec<_>>())
    .bind(queue)
    .execute(tx)
    .await?;
    Ok(())
}

/// Which objects an order for a full load is for.
#[derive(Debug, Clone, Copy)]
pub enum Order<'a> {
    Of(&'a [String]),
    /// Those of them that were loaded before.
    Again(&'a [String]),
    /// Every object that has data in the warehouse.
    All,
}

/// Gives the number of objects ordered.
pub async fn order_loads(tx: &mut PgConnection, order: Order<'_>) -> Result<u64> {
    let (names, only_loaded) = match order {
        Order::Of(names) => (Some(names), false),
        Order::Again(names) => (Some(names), true),
        Order::All => (None, false),
    };
    let ordered = sqlx::query(
        "UPDATE metadata_objects_1c SET full_load_is_required = true, full_load_orders = full_load_orders + 1
         WHERE coalesce(object_full_name = ANY($1), first_met_at IS NOT NULL OR last_full_load_dt IS NOT NULL)
           AND (last_full_load_dt IS NOT NULL OR NOT $2)",
    );
    Ok(ordered.bind(names).bind(only_loaded).execute(tx).await?.rows_affected())
}
