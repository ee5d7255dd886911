//! What a base publishes. One reading of `$metadata` never changes: a new one replaces it whole.

mod edmx;
pub mod excluded;
pub mod layout;
mod meanings;
mod resources;

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use edmx::Edmx;
pub use edmx::NAMESPACE;
use layout::Layout;
use lz4_flex::frame::{FrameDecoder, FrameEncoder};

use super::xml::XmlResult;
use crate::model::{ColumnType, Exclusions, Fields};

#[derive(Debug, Clone)]
pub struct Metadata {
    edmx: Arc<Edmx>,
    /// The entities that only show another object's rows, each with that object.
    owners: Arc<HashMap<String, String>>,
    pub exclusions: Exclusions,
    /// Integer fields that are stored as `numeric`.
    pub widened: Fields,
}

impl Metadata {
    pub fn read(input: impl Read) -> XmlResult<Self> {
        edmx::read(input).map(Self::of)
    }

    fn of(edmx: Edmx) -> Self {
        let mut owners = HashMap::new();
        for (name, entity) in &edmx.entities {
            for collection in entity.collections() {
                owners.insert(layout::row_entity_name(name, entity, collection), name.clone());
            }
        }
        let (exclusions, widened) = Default::default();
        Self { edmx: edmx.into(), owners: owners.into(), exclusions, widened }
    }

    pub fn with(&self, exclusions: &Exclusions, widened: Fields) -> Self {
        Self { edmx: self.edmx.clone(), owners: self.owners.clone(), exclusions: exclusions.clone(), widened }
    }

    /// The types, in the form in which the warehouse keeps them.
    pub fn to_bytes(&self) -> std::io::Result<Vec<u8>> {
        let mut bytes = FrameEncoder::new(Vec::new());
        std::io::Write::write_all(&mut bytes, &serde_json::to_vec(&*self.edmx)?)?;
        Ok(bytes.finish()?)
    }

    pub fn from_bytes(bytes: &[u8]) -> std::io::Result<Self> {
        let mut json = Vec::new();
        FrameDecoder::new(bytes).read_to_end(&mut json)?;
        Ok(Self::of(serde_json::from_slice(&json)?))
    }

    pub fn has_same_types(&self, other: &Self) -> bool {
        self.edmx == other.edmx
    }

    /// The objects' full names, sorted. Excluded ones are among them.
    pub fn objects(&self) -> impl Iterator<Item = &str> {
        self.edmx.entities.keys().filter(|name| !self.owners.contains_key(*name)).map(String::as_str)
    }

    pub fn table_origins(&self) -> impl Iterator<Item = &str> {
        self.edmx.entities.keys().map(String::as_str)
    }

    pub fn declares(&self, origin: &str) -> bool {
        self.edmx.entities.contains_key(origin)
    }

    pub fn owner_of(&self, part: &str) -> Option<&str> {
        self.owners.get(part).map(String::as_str)
    }

    /// An error says why entries of this type cannot be stored.
    pub fn layout(&self, object: &str) -> Result<Layout, String> {
        if let Some(owner) = self.owner_of(object) {
            return Err(format!("{object} is a part of {owner}, and is stored only with it"));
        }
        if self.exclusions.has_object(object) {
            return Err(format!("{object} is excluded: remove it from exclude_objects to store it"));
        }
        let mut layout = self.layout_without(object, &self.exclusions)?;
        for (origin, field) in &self.widened {
            let tables = layout.object.tables.iter_mut().filter(|table| table.origin == *origin);
            let columns = tables.flat_map(|table| &mut table.columns);
            for column in columns.filter(|column| column.origin == *field && column.ty.is_integer()) {
                column.ty = ColumnType::Numeric;
            }
        }
        layout.object.tables.iter().find_map(|table| table.too_wide()).map_or(Ok(layout), Err)
    }

    fn layout_without(&self, object: &str, exclusions: &Exclusions) -> Result<Layout, String> {
        let entity = self.edmx.entities.get(object);
        let entity =
            entity.ok_or_else(|| format!("{object} is not in $metadata: publish it to OData in 1C"))?;
        layout::build(&self.edmx, object, entity, exclusions)
    }
}

#[cfg(test)]
pub mod tests;
