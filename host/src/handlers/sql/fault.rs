//! How a plugin's SQL fails.

use std::fmt;

use sqlx::postgres::PgDatabaseError;

use crate::error::{Error, ErrorKind};

pub const ENDED: &str = "its database session was ended, as happens to a handler that keeps replication \
                         waiting for longer than PRITOK_HANDLER_GRACE, or when PostgreSQL goes away";

#[derive(Debug, Clone)]
pub enum Fault {
    /// Handed to the plugin, which may carry on.
    Sql(SqlError),
    /// Ends the call.
    Fatal(String),
}

#[derive(Debug, Clone, Default)]
pub struct SqlError {
    pub sqlstate: Option<String>,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
}

impl Fault {
    pub fn refusal(message: impl Into<String>) -> Self {
        Self::Sql(SqlError { message: message.into(), ..SqlError::default() })
    }
}

impl From<sqlx::Error> for Fault {
    fn from(error: sqlx::Error) -> Self {
        let refusal = error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
        match refusal {
            Some(refusal) if !refusal.code().starts_with("57P") => {
                let timeout =
                    (refusal.code() == "57014").then_some("The handler's `statement_time` limits this.");
                Self::Sql(SqlError {
                    sqlstate: Some(refusal.code().to_owned()),
                    message: refusal.message().to_owned(),
                    detail: refusal.detail().map(str::to_owned),
                    hint: refusal.hint().or(timeout).map(str::to_owned),
                })
            }
            _ => Error::from(error).into(),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::DatabaseUnreachable => Self::Fatal(format!("{ENDED}: {error}")),
            _ => Self::Fatal(error.to_string()),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fatal(message) => out.write_str(message),
            Self::Sql(SqlError { sqlstate, message, detail, hint }) => {
                out.write_str(message)?;
                sqlstate.iter().try_for_each(|state| write!(out, " (SQLSTATE {state})"))?;
                detail.iter().chain(hint).try_for_each(|more| write!(out, " {more}"))
            }
        }
    }
}
