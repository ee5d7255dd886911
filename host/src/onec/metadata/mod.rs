//! What a base publishes. One reading of `$metadata` never changes: a new one replaces it whole.

mod edmx;
pub mod layout;
mod resources;

use std::collections::HashMap;
use std::io::Read;

use edmx::Edmx;
use layout::Layout;

use super::xml::XmlResult;

#[derive(Debug, PartialEq)]
pub struct Metadata {
    edmx: Edmx,
    /// The entities that only show another object's rows, each with that object.
    owners: HashMap<String, String>,
}

impl Metadata {
    pub fn read(input: impl Read) -> XmlResult<Self> {
        let edmx = edmx::read(input)?;
        let mut owners = HashMap::new();
        for (name, entity) in &edmx.entities {
            for collection in entity.properties.iter().filter(|property| property.row_type().is_some()) {
                owners.insert(layout::row_entity_name(name, entity, collection), name.clone());
            }
        }
        Ok(Self { edmx, owners })
    }

    /// The objects' full names, sorted.
    pub fn objects(&self) -> impl Iterator<Item = &str> {
        self.edmx.entities.keys().filter(|name| !self.owners.contains_key(*name)).map(String::as_str)
    }

    /// The objects and their table parts.
    pub fn table_origins(&self) -> impl Iterator<Item = &str> {
        self.edmx.entities.keys().map(String::as_str)
    }

    pub fn owner_of(&self, part: &str) -> Option<&str> {
        self.owners.get(part).map(String::as_str)
    }

    /// An error says why entries of this type cannot be stored.
    pub fn layout(&self, object: &str) -> Result<Layout, String> {
        if let Some(owner) = self.owner_of(object) {
            return Err(format!("{object} is a part of {owner}, and is stored only with it"));
        }
        let entity = self.edmx.entities.get(object);
        let entity =
            entity.ok_or_else(|| format!("{object} is not in $metadata: publish it to OData in 1C"))?;
        let layout = layout::build(&self.edmx, object, entity)?;
        layout.object.tables.iter().find_map(|table| table.too_wide()).map_or(Ok(layout), Err)
    }
}

#[cfg(test)]
pub mod tests;
