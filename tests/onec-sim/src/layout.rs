//! How an object looks through OData: its properties, its key and its collections of rows.

use crate::field::{Field, Form, Kind, Property, Role};
use crate::object::{Class, Object};
use crate::record::Record;
use crate::reply::Refusal;
use crate::table::Key;

pub(crate) const RECORD_SET: &str = "RecordSet";

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// The name of the entity type and of its set.
    pub name: String,
    pub properties: Vec<Property>,
    pub collections: Vec<Collection>,
}

/// A table part, or a register's `RecordSet`.
#[derive(Clone, Debug)]
pub(crate) struct Collection {
    pub name: String,
    pub row_type: String,
    /// The rows as a flat set of their own.
    pub rows: Layout,
}

impl Layout {
    pub fn flat(name: String, mut properties: Vec<Property>) -> Self {
        // 1C declares the types of composite fields after everything else.
        properties.sort_by_key(|property| property.form == Form::CompositeType);
        Self { name, properties, collections: Vec::new() }
    }

    pub fn of(object: &Object) -> Self {
        if object.has_recorder() {
            return Self::of_record_set(object);
        }
        let name = &object.name;
        if !object.is_reference() {
            let mut properties = keyed(&object.fields, is_information_key);
            if !properties.iter().any(|property| property.key) {
                properties.extend(key_field("SurrogateKey", Kind::Int16));
            }
            return Self::flat(name.clone(), properties);
        }
        let mut own_key = key_field("Ref", Kind::reference(name));
        let part = |(part, fields): &(String, Vec<Field>)| {
            let line_number = key_field("LineNumber", Kind::Int64);
            let properties = [inherited(&own_key, true), line_number, keyed(fields, |_| false)].concat();
            Collection {
                name: part.clone(),
                row_type: format!("{name}_{part}_RowType"),
                rows: Self::flat(format!("{name}_{part}"), properties),
            }
        };
        let collections = object.parts.iter().map(part).collect();
        own_key.extend(keyed(&object.fields, |_| false));
        Self { collections, ..Self::flat(name.clone(), own_key) }
    }

    fn of_record_set(object: &Object) -> Self {
        let name = &object.name;
        let recorder = key_field("Recorder", recorder_kind(object));
        let own = match object.class {
            Class::Subordinate => keyed(&object.fields, is_information_key),
            _ => keyed(&object.fields, |field| field.name == "LineNumber"),
        };
        let properties = [inherited(&recorder, object.recorder_in_key), own].concat();
        let collections = vec![Collection {
            name: RECORD_SET.into(),
            row_type: format!("{name}_RowType"),
            rows: Self::flat(format!("{name}_RecordType"), properties),
        }];
        Self { collections, ..Self::flat(name.clone(), recorder) }
    }

    pub fn property(&self, name: &str) -> Result<&Property, Refusal> {
        self.properties.iter().find(|property| property.name == name).ok_or_else(|| Refusal::no_segment(name))
    }

    pub fn collection(&self, name: &str) -> Result<&Collection, Refusal> {
        self.collections
            .iter()
            .find(|collection| collection.name == name)
            .ok_or_else(|| Refusal::no_segment(name))
    }

    pub fn keys(&self) -> impl Iterator<Item = &Property> {
        self.properties.iter().filter(|property| property.key)
    }

    pub fn key_of(&self, record: &Record) -> Key {
        self.keys().map(|key| record.value(key).unwrap_or(key.empty_value()).to_owned()).collect()
    }
}

pub(crate) fn recorder_kind(register: &Object) -> Kind {
    match register.documents.as_slice() {
        [only] => Kind::reference(only),
        _ => Kind::Composite,
    }
}

fn is_information_key(field: &Field) -> bool {
    field.role == Role::Dimension || field.name == "Period"
}

fn keyed(fields: &[Field], is_key: impl Fn(&Field) -> bool) -> Vec<Property> {
    let properties = |field: &Field| {
        let key = is_key(field);
        field.properties().into_iter().map(move |property| Property { key, ..property })
    };
    fields.iter().flat_map(properties).collect()
}

fn key_field(name: &str, kind: Kind) -> Vec<Property> {
    keyed(&[Field::attribute(name, kind)], |_| true)
}

fn inherited(owner: &[Property], key: bool) -> Vec<Property> {
    owner.iter().map(|property| Property { key, inherited: true, ..property.clone() }).collect()
}
