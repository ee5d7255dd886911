//! What each table's fields mean: where references point, and which fields of a register are dimensions and resources.

use std::collections::HashSet;

use super::Metadata;
use super::edmx::EdmxType;
use super::layout::{LINE_NUMBER, RECORDER, TYPE_SUFFIX, row_entity_name};
use crate::model::{Meaning, REF_KEY};

impl Metadata {
    /// By the 1C name of the table.
    pub fn meanings(&self) -> impl Iterator<Item = (String, Meaning)> {
        self.objects().flat_map(|object| self.meanings_of(object))
    }

    pub fn meanings_of(&self, object: &str) -> Vec<(String, Meaning)> {
        let Some(entity) = self.edmx.entities.get(object) else { return Vec::new() };
        let of = |entity_name: &str, rows: &EdmxType| {
            let own =
                rows.properties.iter().filter(|one| one.row_type().is_none()).map(|one| one.name.to_string());
            // The rows of some table parts do not declare their owner.
            let owner = entity.key.iter().filter(|field| rows.property(field).is_none()).cloned();
            let targets = self.edmx.links.get(entity_name).cloned().unwrap_or_default();
            Meaning {
                object: object.to_owned(),
                properties: owner.chain(own).collect(),
                targets,
                ..Meaning::default()
            }
        };
        let collections = entity.collections().filter_map(|collection| {
            let name = row_entity_name(object, entity, collection);
            let rows = self.edmx.complex.get(collection.row_type()?).or(self.edmx.entities.get(&name))?;
            Some((name.clone(), of(&name, rows)))
        });
        let mut tables: Vec<_> = collections.collect();
        if tables.len() == 1 && !entity.key.iter().any(|field| field == REF_KEY) {
            tables[0].0 = object.to_owned();
            self.classify(&mut tables[0].1);
        } else {
            tables.insert(0, (object.to_owned(), of(object, entity)));
        }
        tables
    }

    /// `$metadata` tells a register's dimensions and resources only through the columns of its virtual tables.
    fn classify(&self, register: &mut Meaning) {
        let virtual_table = |kind| self.edmx.complex.get(&format!("{}_{kind}", register.object));
        let kinds = ["Balance", "Turnover"];
        let Some((kind, totals)) = kinds.into_iter().find_map(|kind| Some((kind, virtual_table(kind)?)))
        else {
            return;
        };
        let field_of = |property: &str| property.strip_suffix("_Key").unwrap_or(property).to_owned();
        let own: HashSet<_> = register.properties.iter().map(|property| field_of(property)).collect();
        let is_own = |field: &str| own.contains(field) || own.contains(&format!("{field}Dr"));
        register.has_balance = kind == "Balance";
        for field in totals.properties.iter().map(|property| field_of(&property.name)) {
            if field.ends_with(TYPE_SUFFIX) || ["Period", LINE_NUMBER, RECORDER].contains(&field.as_str()) {
                continue;
            } else if is_own(&field) {
                register.dimensions.push(field);
            } else if let Some(resource) = field.strip_suffix(kind).filter(|resource| is_own(resource)) {
                register.resources.push(resource.to_owned());
            } else if field.strip_prefix("ExtDimension").is_some_and(|slot| slot.parse::<u8>().is_ok()) {
                register.ext_dimension_slots += 1;
            }
        }
    }
}
