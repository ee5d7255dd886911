//! The recorders whose sub-conto must be read, in `pritok_followed_keys`. An empty key stands for all of a register's.

use std::time::Duration;

use chrono::NaiveDateTime;
use sqlx::{AssertSqlSafe, PgConnection};

use super::store::{Recorder, RegisterTables};
use crate::error::Result;
use crate::model::{IS_DELETED, NameList};
use crate::warehouse::writes;

const RECORDERS_AT_ONCE: i64 = 2000;
const WRITER_POLL: Duration = Duration::from_millis(100);

/// From now on, writers queue the register's recorders. Those that wait for a retry are due again.
pub async fn follow(conn: &mut PgConnection, register: &str) -> Result<()> {
    let follow = sqlx::query(
        "WITH new AS (INSERT INTO pritok_followed_objects VALUES ($1) ON CONFLICT DO NOTHING RETURNING object),
         due AS (UPDATE pritok_followed_keys SET retry_at = DEFAULT WHERE object = $1 AND attempts > 0)
         INSERT INTO pritok_followed_keys (object, key) SELECT object, '{}' FROM new",
    );
    follow.bind(register).execute(conn).await?;
    Ok(())
}

/// Ends the queues of the registers that the setting no longer names.
pub async fn follow_only(conn: &mut PgConnection, listed: &NameList) -> Result<()> {
    let followed = sqlx::query_as(
        "SELECT object, name FROM pritok_followed_objects JOIN pritok_names ON (scope, origin) = ('', object)",
    );
    let followed: Vec<(String, String)> = followed.fetch_all(&mut *conn).await?;
    for (register, _) in followed.iter().filter(|(register, table)| !listed.has(register, table)) {
        tracing::warn!("{register} is not in `ext_dimensions`, so its sub-conto are no longer read or shown");
        let end = sqlx::query(
            "WITH queue AS (DELETE FROM pritok_followed_keys WHERE object = $1),
             health AS (DELETE FROM pritok_jobs WHERE kind = 'ext_dimensions')
             DELETE FROM pritok_followed_objects WHERE object = $1",
        );
        end.bind(register).execute(&mut *conn).await?;
    }
    Ok(())
}

/// The first recorders that are due, in the order of their dates. They stay in the queue.
pub async fn take(conn: &mut PgConnection, tables: &RegisterTables<'_>) -> Result<Vec<Recorder>> {
    list_all_if_asked(conn, tables).await?;
    let take = format!(
        r#"SELECT ids, id, type, first, last, lines FROM (
               SELECT array_agg(id), key[1]::uuid, coalesce(key[2], '') FROM (
                   SELECT * FROM pritok_followed_keys WHERE object = $1 AND key <> '{{}}' AND retry_at <= now() ORDER BY id LIMIT $2) due
               GROUP BY 2, 3) r (ids, id, type),
               LATERAL (SELECT min("Period") AS first, max("Period") AS last, count(*) AS lines FROM {} t
                        WHERE ({}) = (r.id, r.type) AND {IS_DELETED} IS NOT TRUE) stored
           ORDER BY first NULLS FIRST, id"#,
        tables.register_relation(),
        tables.recorder_columns()
    );
    let rows =
        sqlx::query_as(AssertSqlSafe(take)).bind(&tables.origin).bind(RECORDERS_AT_ONCE).persistent(false);
    let recorder = |(queue_ids, id, ty, first, last, lines): (_, _, _, Option<NaiveDateTime>, _, _)| {
        Recorder { queue_ids, id, ty, period: first.zip(last), lines }
    };
    Ok(rows.fetch_all(conn).await?.into_iter().map(recorder).collect())
}

/// Such a request comes before the keys of all later writes.
async fn list_all_if_asked(conn: &mut PgConnection, tables: &RegisterTables<'_>) -> Result<()> {
    let asked = sqlx::query_scalar(
        "SELECT id FROM (SELECT * FROM pritok_followed_keys WHERE object = $1 AND attempts = 0 ORDER BY id LIMIT $2) first WHERE key = '{}'",
    );
    let asked: Vec<i64> = asked.bind(&tables.origin).bind(RECORDERS_AT_ONCE).fetch_all(&mut *conn).await?;
    if asked.is_empty() {
        return Ok(());
    }
    // A write that began before the register was followed queues nothing, so its rows must be among these.
    let (db, register) = (tables.db, std::slice::from_ref(&tables.register.name));
    let now = writes::boundary(db, &[]).await?.at;
    while writes::boundary(db, register).await?.at < now {
        tokio::time::sleep(WRITER_POLL).await;
    }
    let list = format!(
        r#"WITH asked AS (DELETE FROM pritok_followed_keys WHERE object = $1 AND id = ANY($2) RETURNING arrived_at)
           INSERT INTO pritok_followed_keys (object, key, arrived_at)
           SELECT $1, ARRAY[id::text, type], (SELECT min(arrived_at) FROM asked)
           FROM (SELECT {}, min("Period") FROM {} t GROUP BY 1, 2) r (id, type, first) ORDER BY first"#,
        tables.recorder_columns(),
        tables.register_relation()
    );
    let listed = sqlx::query(AssertSqlSafe(list))
        .bind(&tables.origin)
        .bind(asked)
        .persistent(false)
        .execute(conn)
        .await?;
    tracing::info!("reading the sub-conto of all {} recorders of {}", listed.rows_affected(), tables.origin);
    Ok(())
}
