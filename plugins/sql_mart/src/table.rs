//! Keeping the mart's table in the shape of its query. Nothing is ever dropped.

use pritok_sdk::{Result, ensure, ident, sql};

use crate::{Config, Mart, list};

/// The columns of each of the table's indexes, and whether it is unique.
const INDEXES: &str = "
    SELECT ARRAY(SELECT attname::text FROM unnest(indkey) WITH ORDINALITY AS keys (attnum, place)
                 JOIN pg_attribute USING (attnum) WHERE attrelid = indrelid ORDER BY place), indisunique
    FROM pg_index WHERE indrelid = format('%I.%I', :schema, :table)::regclass";

pub fn shape(mart: &Mart<'_>) -> Result<()> {
    let (context, relation, Config { table, key, block, .. }) = (mart.context, mart.relation(), &mart.config);
    context.execute(format!("CREATE TABLE IF NOT EXISTS {relation} AS {} WITH NO DATA", mart.rows()))?;

    let stored = context.query(format!("SELECT * FROM {relation} LIMIT 0"))?;
    for column in &mart.kept {
        // Without a length, `character` would mean a single one.
        let (name, kind) =
            (ident(&column.name), if column.type_name == "character" { "bpchar" } else { &column.type_name });
        let change = match stored.columns().iter().find(|stored| stored.name == column.name) {
            None => format!("ADD {name} {kind}"),
            Some(stored) if stored.type_name != column.type_name => {
                format!("ALTER {name} TYPE {kind} USING {name}::{kind}")
            }
            Some(_) => continue,
        };
        context.execute(format!("ALTER TABLE {relation} {change}"))?;
    }

    let indexes = context.query(sql(INDEXES).bind("schema", context.target_schema()).bind("table", table))?;
    let indexes: Vec<(Vec<String>, bool)> = indexes.parse()?;
    if !indexes.iter().any(|(columns, unique)| *unique && columns == key) {
        let is_new = !indexes.iter().any(|(_, unique)| *unique);
        ensure!(is_new, "{table} was made with another key: drop the table, and it will be built anew");
        context.execute(format!("CREATE UNIQUE INDEX ON {relation} ({})", list(key)))?;
    }
    if let Some(block) = block.as_ref().filter(|block| **block != key[0])
        && !indexes.iter().any(|(columns, _)| columns.first() == Some(block))
    {
        context.execute(format!("CREATE INDEX ON {relation} ({})", ident(block)))?;
    }
    Ok(())
}
