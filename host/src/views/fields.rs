//! From the columns of a table to the fields of 1C, and from those to the columns of a view. No I/O.

use std::collections::HashSet;

use super::catalog::{Catalog, SourceColumn, SourceTable};
use super::words;
use crate::model::quote::{NO_GUID, ident, literal};
use crate::model::{Meaning, REF_KEY, ReferenceRule};

pub const TIMESTAMP: &str = "timestamp without time zone";
pub const REFERENCE_NAMES: &str = "pritok_reference_names";

#[derive(Debug, Clone)]
pub struct Expr {
    pub sql: String,
    pub ty: String,
}

#[derive(Debug, Clone)]
pub enum FieldKind {
    /// Its one part is the value.
    Plain,
    /// Its one part is the GUID. `None` if nothing names the target.
    Reference(Option<String>),
    /// Its parts are the GUID, the type, and the value of a type that has no GUID.
    Composite,
}

#[derive(Debug, Clone)]
pub struct Field {
    /// As in OData, without `_Key`.
    pub origin: String,
    /// In 1C's own language.
    pub name: String,
    pub kind: FieldKind,
    pub parts: Vec<Expr>,
    pub is_in_key: bool,
}

/// A column of a view, or of a function's result.
#[derive(Debug, Clone)]
pub struct Output {
    /// It stays the same when a reference becomes a composite field.
    pub origin: String,
    pub name: String,
    pub value: Expr,
}

/// A reference, and why it has no readable name.
#[derive(Debug, Clone)]
pub struct ReferenceUse {
    pub field: String,
    pub target: Option<String>,
    pub is_resolved: bool,
}

/// The columns for some fields, and the joins that give their names.
#[derive(Debug, Default)]
pub struct Outputs {
    pub columns: Vec<Output>,
    pub joins: String,
    pub references: Vec<ReferenceUse>,
}

impl Expr {
    pub fn new(sql: impl Into<String>, ty: &str) -> Self {
        Self { sql: sql.into(), ty: ty.to_owned() }
    }

    fn of(column: &SourceColumn) -> Self {
        Self::new(format!("t.{}", ident(&column.name)), &column.ty)
    }

    pub fn is_text(&self) -> bool {
        ["text", "character varying"].contains(&self.ty.as_str())
    }
}

impl Field {
    pub fn composite(origin: String, name: String, [id, ty, value]: [String; 3]) -> Self {
        let value = format!("CASE WHEN {id} IS NULL THEN {value} END");
        let parts = vec![Expr::new(id, "uuid"), Expr::new(ty, "text"), Expr::new(value, "text")];
        Self { origin, name, kind: FieldKind::Composite, parts, is_in_key: false }
    }
}

/// Over the rows `t`. A field that 1C has removed stays, as its column does, unless a new field has its name.
pub fn of_table(table: &SourceTable, meaning: &Meaning, rules: &[ReferenceRule]) -> Vec<Field> {
    let declared: HashSet<_> = meaning.properties.iter().map(String::as_str).collect();
    let is_declared = |column: &SourceColumn| declared.contains(column.origin.as_str());
    let (mut fields, mut used, mut origins) = (Vec::new(), HashSet::new(), HashSet::new());
    for wants_declared in [true, false] {
        for column in table.columns.iter().filter(|column| is_declared(column) == wants_declared) {
            if used.contains(&column.origin) || column.origin == "SurrogateKey" {
                continue;
            }
            let beside = |ending| table.column(&format!("{}{ending}", column.origin));
            let ty = beside("_Type").filter(|ty| is_declared(ty) == wants_declared);
            used.extend(
                ty.into_iter()
                    .chain(beside("_Guid").filter(|id| !is_declared(id)))
                    .map(|one| one.origin.clone()),
            );
            let field = field_of(table, meaning, rules, column, ty);
            let is_part_of_other =
                |ending| column.origin.strip_suffix(ending).is_some_and(|field| origins.contains(field));
            if (wants_declared || !is_part_of_other("_Type")) && origins.insert(field.origin.clone()) {
                fields.push(field);
            }
        }
    }
    fields
}

/// `ty` is the column `F_Type` beside it.
fn field_of(
    table: &SourceTable,
    meaning: &Meaning,
    rules: &[ReferenceRule],
    column: &SourceColumn,
    ty: Option<&SourceColumn>,
) -> Field {
    let (class, value) = (table.class(), Expr::of(column));
    let origin = column.origin.strip_suffix("_Key").filter(|_| column.ty == "uuid").unwrap_or(&column.origin);
    let name = words::field(class, meaning.object != table.origin, origin);
    let is_in_key = table.key.contains(&column.name);
    let id = table.column(&format!("{origin}_Guid")).filter(|id| id.ty == "uuid");
    let parts = match (ty.map(Expr::of).filter(Expr::is_text), id) {
        (Some(ty), _) if column.ty == "uuid" => Some([value.sql.clone(), ty.sql, "NULL::text".to_owned()]),
        (Some(ty), Some(id)) if value.is_text() => Some([Expr::of(id).sql, ty.sql, value.sql.clone()]),
        _ => None,
    };
    if let Some(parts) = parts {
        return Field { is_in_key, ..Field::composite(origin.to_owned(), name, parts) };
    }
    let by_hand =
        rules.iter().rev().find(|rule| column.ty == "uuid" && rule.matches(&table.origin, &column.origin));
    let kind = match (by_hand, meaning.targets.get(origin)) {
        _ if column.origin == REF_KEY => FieldKind::Plain,
        (Some(rule), _) => FieldKind::Reference(Some(rule.target.clone())),
        _ if origin == column.origin => FieldKind::Plain,
        (_, None) if origin == "Parent" => FieldKind::Reference(Some(meaning.object.clone())),
        (_, target) => FieldKind::Reference(target.cloned()),
    };
    Field { origin: origin.to_owned(), name, kind, parts: vec![value], is_in_key }
}

/// SQL for the text that 1C shows by default for a reference to the row `alias`. `None` if its fields are not stored.
pub fn presentation(table: &SourceTable, alias: &str) -> Option<String> {
    let column = |origin| Some(format!("{alias}.{}", ident(&table.column(origin)?.name)));
    let text = |origin| Some(format!("NULLIF(rtrim({}::text), '')", column(origin)?));
    let first_of = |origins: [&'static str; 2]| {
        let texts: Vec<_> = origins.into_iter().filter_map(text).collect();
        (!texts.is_empty()).then(|| format!("coalesce({})", texts.join(", ")))
    };
    match table.class() {
        _ if table.is_excluded => None,
        "ChartOfAccounts" => first_of(["Code", "Description"]),
        "Document" | "BusinessProcess" => {
            let date =
                column("Date").filter(|_| table.column("Date").is_some_and(|date| date.ty == TIMESTAMP))?;
            let number = text("Number").map(|number| format!(" || coalesce(' ' || {number}, '')"));
            let name = literal(words::split(&table.origin).1);
            Some(format!(
                "{name}{} || ' от ' || to_char({date}, 'DD.MM.YYYY HH24:MI:SS')",
                number.unwrap_or_default()
            ))
        }
        _ => first_of(["Description", "Code"]),
    }
}

impl Outputs {
    pub fn of(catalog: &Catalog, class: &str, fields: &[Field]) -> Self {
        let mut outputs = Self::default();
        for (at, field) in fields.iter().enumerate() {
            match (&field.kind, field.parts.as_slice()) {
                (FieldKind::Reference(target), [id]) => {
                    outputs.add_reference(catalog, field, target.as_deref(), &id.sql, at)
                }
                (FieldKind::Composite, [id, ty, value]) => {
                    outputs.add_composite(catalog, field, [id, ty, value], at)
                }
                (_, parts) => parts.iter().for_each(|value| outputs.add_plain(class, field, value)),
            }
        }
        outputs
    }

    pub fn add(&mut self, origin: String, name: String, value: Expr) {
        self.columns.push(Output { origin, name, value });
    }

    fn add_part(&mut self, field: &Field, (in_odata, in_1c): (&str, &str), sql: String, ty: &str) {
        self.add(format!("{}{in_odata}", field.origin), format!("{}{in_1c}", field.name), Expr::new(sql, ty));
    }

    fn add_plain(&mut self, class: &str, field: &Field, value @ Expr { sql, ty }: &Expr) {
        let members = words::members(class, &field.origin);
        let value = if !members.is_empty() && value.is_text() {
            let cases =
                members.iter().map(|(english, russian)| format!(" WHEN '{english}' THEN '{russian}'"));
            Expr::new(format!("CASE {sql}{} ELSE {sql}::text END", String::from_iter(cases)), "text")
        } else if field.origin == "Ref" || field.origin == "Period" && field.name == "Период" {
            // They are never empty, and so their indexes stay of use.
            value.clone()
        } else if ty == TIMESTAMP {
            Expr::new(format!("NULLIF({sql}, '0001-01-01')"), ty)
        } else if field.is_in_key && value.is_text() {
            Expr::new(format!("NULLIF({sql}::text, '')"), "text")
        } else if field.is_in_key && ty == "uuid" {
            Expr::new(format!("NULLIF({sql}, {NO_GUID})"), ty)
        } else {
            value.clone()
        };
        // The two properties of a value storage.
        let name = field.name.strip_suffix("_Base64Data").map(str::to_owned);
        let name = name.or_else(|| Some(format!("{}_Тип", field.name.strip_suffix("_Type")?)));
        self.add(field.origin.clone(), name.unwrap_or_else(|| field.name.clone()), value);
    }

    /// PostgreSQL leaves out a left join on a primary key if the query uses none of its columns.
    fn add_reference(&mut self, catalog: &Catalog, field: &Field, target: Option<&str>, id: &str, at: usize) {
        let (table, alias) = (target.and_then(|target| catalog.target(target)), format!("r{at}"));
        let name = table.and_then(|table| {
            let name = presentation(table, &alias)?;
            self.joins +=
                &format!("\nLEFT JOIN {} {alias} ON {alias}.{} = {id}", table.relation, ident(REF_KEY));
            Some(name)
        });
        let (target, is_resolved) = (target.map(str::to_owned), name.is_some());
        self.references.push(ReferenceUse { field: field.name.clone(), target, is_resolved });
        self.add_part(field, ("", ""), name.unwrap_or_else(|| "NULL::text".to_owned()), "text");
        let id = if field.is_in_key { format!("NULLIF({id}, {NO_GUID})") } else { id.to_owned() };
        self.add_part(field, ("_Key", "_Ссылка"), id, "uuid");
    }

    fn add_composite(&mut self, catalog: &Catalog, field: &Field, parts: [&Expr; 3], at: usize) {
        let [id, ty, value] = parts.map(|part| &part.sql);
        let names = catalog.relation(REFERENCE_NAMES);
        self.joins += &format!("\nLEFT JOIN {names} r{at} ON r{at}.ref = {id} AND r{at}.object = {ty}");
        let value = format!("NULLIF(NULLIF(NULLIF({value}, ''), {NO_GUID}), '0001-01-01T00:00:00')");
        self.add_part(field, ("", ""), format!("coalesce(r{at}.name, {value})"), "text");
        self.add_part(field, ("_Key", "_Ссылка"), id.clone(), "uuid");
        self.add_part(
            field,
            ("_Type", "_Тип"),
            format!("{}({ty})", catalog.relation("pritok_type_name")),
            "text",
        );
    }
}
