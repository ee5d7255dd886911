//! The settings of a warehouse's views, totals and sub-conto.

use super::keys;
use super::section::Section;
use crate::error::{Error, Result};
use crate::model::{NameList, ReferenceRule};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ViewSettings {
    pub is_on: bool,
    pub prefix: String,
    pub role: Option<String>,
    pub references: Vec<ReferenceRule>,
    pub totals: NameList,
    pub ext_dimensions: NameList,
}

impl ViewSettings {
    pub(super) fn read(section: &Section) -> Result<Self> {
        Ok(Self {
            is_on: section.get(&keys::VIEWS)?,
            prefix: section.optional(&keys::VIEWS_PREFIX)?.unwrap_or_default(),
            role: section.optional(&keys::VIEWS_ROLE)?,
            references: section.optional(&keys::VIEWS_REFERENCES)?.unwrap_or_default(),
            totals: section.optional(&keys::TOTALS)?.unwrap_or_default(),
            ext_dimensions: section.optional(&keys::EXT_DIMENSIONS)?.unwrap_or_default(),
        })
    }

    /// Of two exchanges.
    pub(super) fn check_conflict(&self, other: &Self, is_same_schema: bool) -> Result<()> {
        let message = if is_same_schema && self != other {
            "two exchanges fill one schema, and differ in views, totals or ext_dimensions: give both the same"
        } else if !is_same_schema && self.is_on && other.is_on && self.prefix == other.prefix {
            "two bases would have the same views: give each [[exchange]] its own views_prefix"
        } else {
            return Ok(());
        };
        Err(Error::settings(message))
    }
}
