//! An item of `views_references`: the target of a reference, as a person has named it.

use super::exclusions::{Exclusion, Exclusions};
use super::object_name::odata_name;

#[derive(Debug, Clone)]
pub struct ReferenceRule {
    pub typed: String,
    /// A field is named in the same ways as in `exclude_fields`.
    field: Exclusions,
    /// An object's name in OData, or the name of its table.
    pub target: String,
}

impl ReferenceRule {
    pub fn parse(typed: &str) -> Result<Self, String> {
        let Some((field, target)) = typed.split_once('=').filter(|(_, target)| !target.is_empty()) else {
            return Err(format!("{typed:?} is not OBJECT.FIELD=TARGET, such as *.Склад=Справочник.Склады"));
        };
        let field = Exclusions(vec![Exclusion::parse(Exclusion::FIELDS, field)?]);
        Ok(Self { typed: typed.to_owned(), field, target: odata_name(target) })
    }

    pub fn matches(&self, table: &str, property: &str) -> bool {
        self.field.fields_of(table).has(property)
    }
}

impl PartialEq for ReferenceRule {
    fn eq(&self, other: &Self) -> bool {
        self.typed == other.typed
    }
}
