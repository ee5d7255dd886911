//! Reading the rows of a table that changed in a window, in an order in which a later call can continue.

mod query;
mod table;

use std::collections::VecDeque;

use chrono::{DateTime, Utc};

pub use query::ChangesRequest;
pub use table::{TableColumn, TableInfo, describe, read as read_table};

use super::checkpoint::Position;
use super::sql::{ResultColumn, Scalar, Session, SessionError, SessionResult, SqlCursor, SqlValue};
use super::{Call, failure};
use crate::postgres::with_timeout;
use query::{ChangesQuery, Statement};

pub struct Change {
    pub key: Vec<SqlValue>,
    pub deleted: bool,
    pub row: Vec<SqlValue>,
}

pub struct ChangeReader {
    /// As in signals.
    table: String,
    query: ChangesQuery,
    pub columns: Vec<ResultColumn>,
    pub key: Vec<ResultColumn>,
    boundary: DateTime<Utc>,
    /// The stamp and number after which deleted rows are read. `None` when none is left.
    deletions_after: Option<(Option<DateTime<Utc>>, i64)>,
    /// The statements that are still to be opened.
    statements: VecDeque<Statement>,
    cursor: Option<SqlCursor>,
    /// The next batch is the first after a checkpoint.
    is_resumed: bool,
}

impl ChangeReader {
    pub async fn open(session: &mut Session, call: &Call, request: ChangesRequest) -> SessionResult<Self> {
        let table = call.schemas.source(&request.table);
        // First, so that the window is not finished if the handler ignores an error.
        let position = session.progress.reading()?.open(&table).map_err(failure)?;
        let info = describe(&session.db, call, &request.table).await?;
        let query = ChangesQuery::new(&info, request)
            .map_err(|why| SessionError::refused(format!("cannot read the changes of {table}: {why}")))?;
        // This also checks that the handler's login may read the table, before it gets any deleted key.
        let Statement { sql, parameters } = query.no_rows();
        let (key, columns) = query.split(session.query(&sql, &parameters).await?.columns);
        Ok(Self {
            deletions_after: match position {
                None => Some((call.last_run_at, i64::MAX)),
                Some(Position::Deletion { merged_on, id }) => Some((Some(merged_on), id)),
                Some(Position::Row { .. }) => None,
            },
            statements: query.rows_after(position.as_ref()).into(),
            is_resumed: position.is_some(),
            boundary: call.boundary,
            cursor: None,
            table,
            query,
            columns,
            key,
        })
    }

    /// Only an empty batch is the end.
    pub async fn fetch(&mut self, session: &mut Session, count: u32) -> SessionResult<Vec<Change>> {
        if count == 0 {
            return Err(SessionError::refused("cannot fetch 0 changes: ask for at least one"));
        }
        let (mut rows, mut position) = self.fetch_deletions(session, count).await?;
        let are_deletions = position.is_some();
        if !are_deletions {
            // The rows that were read before an error are gone, so the handler must not go on.
            rows =
                self.fetch_rows(session, count).await.map_err(|error| SessionError::Fatal(error.into()))?;
            position = rows.last().map(|row| self.query.position(row)).transpose()?;
        }
        session.progress.reading()?.advance(&self.table, position);
        let change = |row: Vec<_>| {
            let deleted = are_deletions || self.query.is_deleted(&row);
            let (key, row) = self.query.split(row);
            Change { key, deleted, row }
        };
        Ok(rows.into_iter().map(change).collect())
    }

    /// Through the daemon's login: the handler's own has no right to the service tables.
    async fn fetch_deletions(
        &mut self,
        session: &mut Session,
        count: u32,
    ) -> SessionResult<(Vec<Vec<SqlValue>>, Option<Position>)> {
        let Some((merged_on, id)) = self.deletions_after else { return Ok(Default::default()) };
        let logged = sqlx::query_as(
            "SELECT merged_on, id, (key || jsonb_build_object('merged_on', merged_on))::text FROM pritok_deleted_rows
             WHERE table_name = $1 AND (merged_on, id) > (coalesce($2::timestamptz, '-infinity'), $3) AND merged_on <= $4
             ORDER BY 1, 2 LIMIT $5",
        );
        let logged = logged.bind(&self.table).bind(merged_on).bind(id).bind(self.boundary);
        let logged: Vec<(DateTime<Utc>, i64, String)> =
            with_timeout(logged.bind(i64::from(count)).fetch_all(session.db.pool())).await?;
        let Some(&(merged_on, id, _)) = logged.last() else {
            self.deletions_after = None;
            return Ok(Default::default());
        };
        let keys = Vec::from_iter(logged.into_iter().map(|(.., key)| key)).join(",");
        let Statement { sql, parameters } = self.query.deleted_rows(Scalar::Json(format!("[{keys}]")));
        let rows = session.query(&sql, &parameters).await?.rows;
        self.deletions_after = Some((Some(merged_on), id));
        Ok((rows, Some(Position::Deletion { merged_on, id })))
    }

    async fn fetch_rows(&mut self, session: &mut Session, count: u32) -> SessionResult<Vec<Vec<SqlValue>>> {
        if std::mem::take(&mut self.is_resumed) {
            return self.fetch_first_rows(session, count).await;
        }
        let mut rows = Vec::new();
        while rows.len() < count as usize {
            let Some(cursor) = &self.cursor else {
                let Some(Statement { sql, parameters }) = self.statements.pop_front() else { break };
                self.cursor = Some(session.open_cursor(&sql, &parameters).await?);
                continue;
            };
            rows.append(&mut session.fetch(cursor, count - rows.len() as u32).await?);
            if rows.len() < count as usize {
                self.close(session).await?;
            }
        }
        Ok(rows)
    }

    /// Many calls read only one batch. With a limit, PostgreSQL plans for that, and not for all the rest.
    async fn fetch_first_rows(
        &mut self,
        session: &mut Session,
        count: u32,
    ) -> SessionResult<Vec<Vec<SqlValue>>> {
        let mut rows = Vec::new();
        for Statement { sql, parameters } in std::mem::take(&mut self.statements) {
            let limited = format!("{sql} LIMIT {}", count as usize - rows.len());
            rows.append(&mut session.query(&limited, &parameters).await?.rows);
            if let Some(last) = rows.get(count as usize - 1) {
                self.statements = self.query.rows_after(Some(&self.query.position(last)?)).into();
                break;
            }
        }
        Ok(rows)
    }

    pub async fn close(&mut self, session: &mut Session) -> SessionResult<()> {
        match self.cursor.take() {
            Some(cursor) => session.close_cursor(cursor).await,
            None => Ok(()),
        }
    }
}
