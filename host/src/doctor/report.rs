//! The results of the checks.

use std::collections::HashMap;

use serde::Serialize;

use crate::error::Error;
use crate::postgres::Database;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
pub enum Area {
    Settings,
    Database,
    #[serde(rename = "1c")]
    #[value(name = "1c")]
    Onec,
    SqlServer,
    Plugins,
    Marts,
    Outputs,
}

impl Area {
    pub fn title(self) -> &'static str {
        match self {
            Self::Settings => "Settings",
            Self::Database => "PostgreSQL",
            Self::Onec => "1C",
            Self::SqlServer => "SQL Server",
            Self::Plugins => "Plugins",
            Self::Marts => "Marts",
            Self::Outputs => "Outputs",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckOutcome {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct DoctorCheck {
    pub area: Area,
    pub outcome: CheckOutcome,
    pub text: String,
    /// What to do. Empty if there is nothing to do.
    pub remedy: String,
}

pub struct Checklist {
    pub checks: Vec<DoctorCheck>,
    /// Empty means all of them.
    pub(super) only: Vec<Area>,
    area: Area,
    show: fn(&DoctorCheck),
}

impl Checklist {
    pub fn new(only: &[Area], show: fn(&DoctorCheck)) -> Self {
        Self { checks: Vec::new(), only: only.to_vec(), area: Area::Settings, show }
    }

    /// Starts an area, and returns whether it must be checked.
    pub(super) fn enter(&mut self, area: Area) -> bool {
        self.area = area;
        self.only.is_empty() || self.only.contains(&area)
    }

    fn add(&mut self, outcome: CheckOutcome, text: impl Into<String>, remedy: impl Into<String>) {
        let check = DoctorCheck { area: self.area, outcome, text: text.into(), remedy: remedy.into() };
        (self.show)(&check);
        self.checks.push(check);
    }

    pub(super) fn pass(&mut self, text: impl Into<String>) {
        self.add(CheckOutcome::Ok, text, "");
    }

    pub(super) fn warn(&mut self, text: impl Into<String>, remedy: impl Into<String>) {
        self.add(CheckOutcome::Warning, text, remedy);
    }

    pub(super) fn fail(&mut self, text: impl Into<String>, remedy: impl Into<String>) {
        self.add(CheckOutcome::Failed, text, remedy);
    }

    pub(super) fn warn_of_legacy_tls(&mut self, server: &str, variable: &str) {
        let text = format!("old ciphers and weak certificates are allowed for {server}");
        self.warn(text, format!("Remove {variable} when the server has been updated."));
    }

    /// `otherwise` is the advice for an error whose kind has no advice.
    pub(super) fn fail_with(&mut self, error: &Error, otherwise: &str) {
        let advice = error.kind().policy().advice;
        self.fail(error.to_string(), if advice.is_empty() { otherwise } else { advice });
    }
}

/// The tables that a source can fill, each with the command that fills it.
pub type SourceTables = HashMap<String, String>;

/// What earlier checks found, for the later ones. Both maps are by the schema in the settings.
#[derive(Default)]
pub struct Discovered {
    /// Without those that cannot be used.
    pub databases: HashMap<Option<String>, Database>,
    /// `None` if one of the schema's sources could not be asked.
    pub source_tables: HashMap<Option<String>, Option<SourceTables>>,
}

impl Discovered {
    pub fn add_tables(&mut self, schema: &Option<String>, tables: Option<SourceTables>) {
        match (self.source_tables.entry(schema.clone()).or_insert(Some(HashMap::new())), tables) {
            (Some(known), Some(tables)) => known.extend(tables),
            (known, _) => *known = None,
        }
    }
}
