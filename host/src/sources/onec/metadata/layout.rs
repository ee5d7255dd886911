//! How an object's entries map to tables. It follows from the structure of the types alone, so a
//! class of objects that Pritok does not know works too.

use rustc_hash::{FxHashMap, FxHashSet};

use super::edmx::{Edmx, EdmxProperty, EdmxType, MAX_FIELDS, NAMESPACE};
use super::resources;
use crate::model::{Column, ColumnType, Exclusions, Object, REF_KEY, Role, Table, database_name};

pub const LINE_NUMBER: &str = "LineNumber";
pub const RECORDER: &str = "Recorder";
pub const TYPE_SUFFIX: &str = "_Type";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Keyed by a reference, perhaps with table parts: catalogs, documents, charts, tasks.
    Reference,
    /// An entry is all of one recorder's rows.
    RecordSet,
    /// An entry is one row: independent registers and constants.
    Flat,
}

#[derive(Debug)]
pub struct Layout {
    pub object: Object,
    pub form: Form,
    /// The entry's own properties. In a record set these are the recorder alone.
    pub head: RowLayout,
    pub collections: Vec<Collection>,
}

/// A table part, or the rows of a record set.
#[derive(Debug)]
pub struct Collection {
    pub name: String,
    /// The position in [`Object::tables`].
    pub table: usize,
    pub row: RowLayout,
}

/// How the properties of one element fill the columns of a table, by position.
#[derive(Debug, Default)]
pub struct RowLayout {
    /// By the property's name.
    pub properties: FxHashMap<Box<[u8]>, PropertyUse>,
    pub cells: Vec<CellLayout>,
    pub deletion_mark: Option<usize>,
    pub active: Option<usize>,
    pub line_number: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PropertyUse {
    Column(usize),
    /// The position in [`Layout::collections`].
    Collection(usize),
    /// A row's copy of its owner or recorder, which is taken from the entry.
    Repeated,
    /// A value storage's stream, whose data comes in a property beside it.
    Stream,
    Excluded,
}

#[derive(Debug, Clone, Copy)]
pub struct CellLayout {
    pub kind: CellKind,
    pub in_key: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CellKind {
    Plain,
    /// The `F_Type` of a composite field.
    TypeName,
    /// The `F` of a composite field.
    Composite {
        type_at: usize,
    },
    /// The `F_Guid` of a composite field, which 1C does not send.
    Reference {
        value_at: usize,
        type_at: usize,
    },
}

fn form_of(entity: &EdmxType) -> Form {
    if entity.key.iter().any(|field| field == REF_KEY) {
        return Form::Reference;
    }
    // A record set has no reference, and its rows are its only collection.
    if entity.collections().take(2).count() == 1 { Form::RecordSet } else { Form::Flat }
}

/// The entity that shows a collection's rows as a set of their own.
pub fn row_entity_name(object: &str, entity: &EdmxType, collection: &EdmxProperty) -> String {
    format!("{object}_{}", if form_of(entity) == Form::RecordSet { "RecordType" } else { &collection.name })
}

/// An error says why the object cannot be stored.
pub fn build(edmx: &Edmx, name: &str, entity: &EdmxType, exclusions: &Exclusions) -> Result<Layout, String> {
    let declared = entity.key.iter().filter_map(|field| entity.property(field));
    let group: Vec<_> = declared.filter(|property| column_type(edmx, property).is_some()).collect();
    if group.is_empty() || group.len() < entity.key.len() {
        return Err(format!("{name} has no usable key in $metadata"));
    }
    let form = form_of(entity);
    let mut builder = TableBuilder { edmx, exclusions, group, form, fields: 0 };

    let (own_table, mut head) = builder.table(name, entity, &entity.key)?;
    if form == Form::RecordSet && own_table.columns.len() > own_table.group_len {
        return Err(format!(
            "{name} cannot be stored: it has other properties than its key and its record set"
        ));
    }
    let mut tables = if form == Form::RecordSet { Vec::new() } else { vec![own_table] };
    let mut collections = Vec::new();
    for property in entity.collections() {
        if form != Form::RecordSet && exclusions.has_part(name, &property.name) {
            head.declare(property, PropertyUse::Excluded);
            continue;
        }
        if !head.declare(property, PropertyUse::Collection(collections.len())) {
            return Err(format!("$metadata declares {name}.{} twice", property.name));
        }
        let (table, row) = builder.collection(name, entity, property)?;
        collections.push(Collection { name: property.name.to_string(), table: tables.len(), row });
        tables.push(table);
    }
    Ok(Layout { object: Object { name: name.to_owned(), tables }, form, head, collections })
}

/// `None` for what is not a column: a collection of rows, or a stream.
fn column_type(edmx: &Edmx, property: &EdmxProperty) -> Option<ColumnType> {
    Some(match &*property.ty {
        "Edm.Stream" => return None,
        _ if property.row_type().is_some() => return None,
        "Edm.Boolean" => ColumnType::Boolean,
        "Edm.Int16" => ColumnType::SmallInt,
        "Edm.Int32" => ColumnType::Integer,
        "Edm.Int64" => ColumnType::BigInt,
        // Whatever the name says, 1C's fractional numbers are exact decimals.
        "Edm.Double" | "Edm.Decimal" => ColumnType::Numeric,
        "Edm.DateTime" => ColumnType::Timestamp,
        "Edm.Guid" => ColumnType::Uuid,
        other if other.starts_with("Collection(") => ColumnType::Jsonb,
        other if other.strip_prefix(NAMESPACE).is_some_and(|name| edmx.complex.contains_key(name)) => {
            ColumnType::Jsonb
        }
        _ => ColumnType::Text,
    })
}

struct TableBuilder<'a> {
    edmx: &'a Edmx,
    exclusions: &'a Exclusions,
    /// The entry's key, which comes first in every table of the object.
    group: Vec<&'a EdmxProperty>,
    form: Form,
    /// How many fields its tables have so far.
    fields: usize,
}

impl TableBuilder<'_> {
    fn collection(
        &mut self,
        object: &str,
        entity: &EdmxType,
        property: &EdmxProperty,
    ) -> Result<(Table, RowLayout), String> {
        let row_name = row_entity_name(object, entity, property);
        let row_entity = self.edmx.entities.get(&row_name);
        let row_type = property.row_type().and_then(|name| self.edmx.complex.get(name)).or(row_entity);
        let row_type = row_type
            .ok_or_else(|| format!("$metadata does not declare the rows of {object}.{}", property.name))?;
        let key = match row_entity {
            Some(row_entity) if !row_entity.key.is_empty() => row_entity.key.clone(),
            _ => entity.key.iter().cloned().chain([LINE_NUMBER.to_owned()]).collect(),
        };

        let origin = if self.form == Form::RecordSet { object } else { &row_name };
        let (mut table, mut row) = self.table(origin, row_type, &key)?;
        for field in &self.group {
            row.declare(field, PropertyUse::Repeated);
        }
        if self.form == Form::RecordSet {
            resources::mark(self.edmx, &mut table);
        }
        Ok((table, row))
    }

    fn table(
        &mut self,
        origin: &str,
        structure: &EdmxType,
        key: &[String],
    ) -> Result<(Table, RowLayout), String> {
        self.fields += self.group.len() + structure.properties.len();
        if self.fields > MAX_FIELDS {
            return Err(format!("{origin} is too wide: its object has more than {MAX_FIELDS} fields"));
        }
        let mut row = RowLayout::default();
        let mut columns = Vec::new();
        let mut strings = FxHashSet::default();
        let excluded = self.exclusions.fields_of(origin);
        for property in self.group.iter().copied().chain(&structure.properties) {
            let is_declared = row.properties.contains_key(property.name.as_bytes());
            let used_as = match column_type(self.edmx, property) {
                _ if is_declared || property.row_type().is_some() => continue,
                _ if columns.len() >= self.group.len() && excluded.has(&property.name) => {
                    PropertyUse::Excluded
                }
                None => PropertyUse::Stream,
                Some(ty) => {
                    row.cells.push(CellLayout { kind: CellKind::Plain, in_key: false });
                    columns.push(column(&property.name, ty));
                    strings.extend((&*property.ty == "Edm.String").then_some(&*property.name));
                    PropertyUse::Column(columns.len() - 1)
                }
            };
            row.declare(property, used_as);
        }
        self.pair_composites(&strings, &mut columns, &mut row);

        let position =
            |field: &String| row.column(field).ok_or_else(|| format!("{origin} has no key field {field}"));
        let mut key = key.iter().map(position).collect::<Result<Vec<_>, _>>()?;
        // The entry's key comes first in the primary key, whose index then finds an entry's rows.
        key.sort_unstable();
        key.dedup();
        for at in (0..self.group.len()).chain(key.iter().copied()) {
            row.cells[at].in_key = true;
        }
        let flag =
            |row: &RowLayout, name| row.column(name).filter(|&at| columns[at].ty == ColumnType::Boolean);
        row.deletion_mark = flag(&row, "DeletionMark");
        // In other objects a field of this name is the configuration's own, and can mean anything.
        row.active = flag(&row, "Active").filter(|_| self.form == Form::RecordSet);
        let completes_key = |at: &usize| key.iter().copied().eq((0..self.group.len()).chain([*at]));
        row.line_number = row.column(LINE_NUMBER).filter(completes_key);

        let name = database_name(origin);
        Ok((Table { origin: origin.to_owned(), name, columns, key, group_len: self.group.len() }, row))
    }

    /// Finds each pair of `F` and `F_Type`, and adds its `F_Guid`.
    fn pair_composites(&self, strings: &FxHashSet<&str>, columns: &mut Vec<Column>, row: &mut RowLayout) {
        for type_at in 0..columns.len() {
            let type_name = columns[type_at].origin.as_str();
            let Some(field) = type_name.strip_suffix(TYPE_SUFFIX) else { continue };
            let are_strings = strings.contains(field) && strings.contains(type_name);
            let Some(value_at) = row.column(field).filter(|_| are_strings) else { continue };
            row.cells[type_at].kind = CellKind::TypeName;
            if self.form == Form::RecordSet && field == RECORDER {
                columns[value_at].ty = ColumnType::Uuid;
                continue;
            }
            row.cells[value_at].kind = CellKind::Composite { type_at };
            let mut origin = format!("{field}_Guid");
            while row.properties.contains_key(origin.as_bytes()) {
                origin.push('_');
            }
            columns.push(column(&origin, ColumnType::Uuid));
            row.cells.push(CellLayout { kind: CellKind::Reference { value_at, type_at }, in_key: false });
        }
    }
}

fn column(origin: &str, ty: ColumnType) -> Column {
    let role = if origin == "DataVersion" { Role::Version } else { Role::Data };
    Column { origin: origin.to_owned(), name: database_name(origin), ty, role }
}

impl Layout {
    /// The types of a key's composite values. Keys of one kind are asked for by the same filter.
    pub fn kind_of_key(&self, key: &[String]) -> String {
        let values = self.object.key_columns().into_iter().zip(key);
        let types = values.filter(|((at, _), _)| self.head.cells[*at].kind == CellKind::TypeName);
        types.map(|(_, value)| value.as_str()).collect::<Vec<_>>().join(",")
    }
}

impl RowLayout {
    /// False if the name was declared already.
    fn declare(&mut self, property: &EdmxProperty, used_as: PropertyUse) -> bool {
        self.properties.insert(property.name.as_bytes().into(), used_as).is_none()
    }

    pub fn column(&self, property: &str) -> Option<usize> {
        match self.properties.get(property.as_bytes()) {
            Some(PropertyUse::Column(at)) => Some(*at),
            _ => None,
        }
    }
}
