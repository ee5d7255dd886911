//! The one error type. What to do about each kind is decided in [`crate::retry`].

use std::fmt::Write;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where a failure happened and what it was.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// A setting or an argument is wrong; the message gives the remedy.
    Settings,
    /// A command could not do what was asked; the message gives the remedy.
    Refused,
    /// The warehouse is not equal to its source.
    Differences,
    OnecUnreachable,
    OnecTimeout,
    OnecCertificate,
    OnecBusy,
    OnecFailed,
    OnecOutOfMemory,
    OnecLogin,
    OnecForbidden,
    OnecNotFound,
    OnecRejected,
    /// A reply with status 200 that is not the document asked for.
    OnecBadReply,
    SqlServerUnreachable,
    SqlServerCertificate,
    SqlServerLogin,
    /// A deadlock, or a lock that was not granted in time.
    SqlServerBusy,
    SqlServerRejected,
    DatabaseUnreachable,
    DatabaseConflict,
    DatabaseExhausted,
    DatabaseDenied,
    DatabaseRejected,
    DatabaseUnsupported,
    /// Something of the user's stands in the way of a table change.
    SchemaBlocked,
    /// Another process holds the node, the object or the handler.
    Taken,
    /// The process was frozen for a while.
    Paused,
    /// A plugin could not be loaded, or its call failed; the message gives what is known.
    Handler,
    Spool,
    Internal,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn settings(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Settings, message)
    }

    pub fn spool(cause: std::io::Error) -> Self {
        Self::new(ErrorKind::Spool, format!("cannot use a temporary file: {cause}"))
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says what was being done, in front of the cause.
    pub fn during(self, step: impl std::fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{step}: {}", self.message) }
    }
}

/// An error's text followed by the texts of its causes.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut cause = error.source();
    while let Some(inner) = cause {
        let inner_text = inner.to_string();
        if !text.contains(&inner_text) {
            let _ = write!(text, ": {inner_text}");
        }
        cause = inner.source();
    }
    text
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        use sqlx::Error as Sqlx;
        let (kind, text) = match &error {
            Sqlx::Database(refusal) => {
                let state = refusal.code().unwrap_or_default();
                (kind_of_sqlstate(&state), format!("{} (SQLSTATE {state})", refusal.message()))
            }
            Sqlx::Io(_) | Sqlx::Tls(_) | Sqlx::Protocol(_) | Sqlx::PoolTimedOut | Sqlx::PoolClosed => {
                (ErrorKind::DatabaseUnreachable, with_causes(&error))
            }
            _ => (ErrorKind::DatabaseRejected, with_causes(&error)),
        };
        Self::new(kind, format!("PostgreSQL: {text}"))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(ErrorKind::Internal, error.to_string())
    }
}

fn kind_of_sqlstate(state: &str) -> ErrorKind {
    match (state.get(..2), state) {
        (Some("40"), _) | (_, "55P03" | "57014") => ErrorKind::DatabaseConflict,
        (Some("08" | "57"), _) | (_, "25006" | "25P03") => ErrorKind::DatabaseUnreachable,
        (Some("53"), _) => ErrorKind::DatabaseExhausted,
        (Some("28" | "3D"), _) | (_, "42501") => ErrorKind::DatabaseDenied,
        _ => ErrorKind::DatabaseRejected,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sqlstates_are_sorted_by_what_cures_them() {
        for (state, kind) in [
            ("40P01", ErrorKind::DatabaseConflict),
            ("55P03", ErrorKind::DatabaseConflict),
            ("57P01", ErrorKind::DatabaseUnreachable),
            ("53100", ErrorKind::DatabaseExhausted),
            ("28P01", ErrorKind::DatabaseDenied),
            ("23514", ErrorKind::DatabaseRejected),
            ("", ErrorKind::DatabaseRejected),
        ] {
            assert_eq!(kind_of_sqlstate(state), kind, "{state}");
        }
    }
}
