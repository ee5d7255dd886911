//! An accumulation or accounting register as dimensions and amounts. No I/O.

use super::catalog::{Catalog, SourceTable};
use super::fields::{Expr, Field, FieldKind, TIMESTAMP};
use super::words::{self, SIDES};
use crate::model::quote::ident;
use crate::model::{EXT_DIMENSIONS, IS_DELETED, MERGED_ON, Meaning, ReferenceRule, sha256};

pub const PERIOD: &str = r#"t."Period""#;

/// What one row adds to a resource.
#[derive(Debug, Clone)]
pub struct Amount {
    /// A receipt or a debit.
    pub plus: String,
    pub minus: String,
    pub net: String,
}

/// Rows that are summed: the movements of one side, or stored totals.
#[derive(Debug, Clone)]
pub struct Rows {
    /// The parts of all dimensions.
    pub dimensions: Vec<String>,
    pub amounts: Vec<Amount>,
    /// `FROM … WHERE …`, which more conditions can follow.
    pub from: String,
}

#[derive(Debug, Clone)]
pub struct Register {
    pub origin: String,
    pub table: String,
    /// The column with the recorder's GUID.
    pub recorder: String,
    pub has_balance: bool,
    pub is_accounting: bool,
    /// Their parts are `g.d0`, `g.d1` and so on. An accounting register has its account first.
    pub dimensions: Vec<Field>,
    pub resources: Vec<String>,
    pub movements: Vec<Rows>,
    /// The table of its sub-conto, if they are read.
    pub ext_table: Option<String>,
}

/// The sub-conto of an accounting register.
pub struct ExtDimensions<'a> {
    register: &'a SourceTable,
    table: &'a SourceTable,
    /// The chart of characteristic types that has their kinds.
    kinds: Option<String>,
    slots: usize,
}

impl<'a> ExtDimensions<'a> {
    pub fn of(
        catalog: &'a Catalog,
        register: &'a SourceTable,
        meaning: &Meaning,
        rules: &[ReferenceRule],
    ) -> Option<Self> {
        let table = catalog.tables.get(&format!("{}{EXT_DIMENSIONS}", register.origin))?;
        let by_hand = rules.iter().rev().find(|rule| rule.matches(&register.origin, "ВидСубконто"));
        // `$metadata` does not link the two. A wrong guess finds no GUID, so it gives no wrong name.
        let name = words::split(&register.origin).1;
        let likeness = |chart: &&String| {
            let rest = chart.strip_prefix("ChartOfCharacteristicTypes_ВидыСубконто")?;
            Some(rest.chars().zip(name.chars()).take_while(|(one, other)| one == other).count())
        };
        let charts = catalog.meanings.values().map(|meaning| &meaning.object);
        let guess =
            charts.filter(|chart| chart.starts_with("ChartOfCharacteristicTypes_")).max_by_key(likeness);
        let kinds = by_hand.map(|rule| &rule.target).or(guess).cloned();
        let slots = meaning.ext_dimension_slots;
        catalog.followed.contains(&register.origin).then_some(Self { register, table, kinds, slots })
    }

    /// The fields of one side, and their joins to the rows `t`. `side` is SQL for `Dr` or `Cr`.
    pub fn fields(&self, side: &str, (in_odata, in_1c): (&str, &str)) -> (Vec<Field>, String) {
        let (mut fields, mut joins) = (Vec::new(), String::new());
        let recorder = match self.register.key.iter().any(|name| name == "Recorder") {
            true => r#"t."Recorder", t."Recorder_Type""#,
            false => r#"t."Recorder_Key", ''"#,
        };
        for slot in 1..=self.slots {
            let e = format!("e{}{slot}", in_odata.to_lowercase());
            // The stamp keeps the sub-conto of an earlier posting from being shown with a new one.
            joins += &format!(
                r#"
LEFT JOIN {} {e} ON ({e}."Recorder", {e}."Recorder_Type") = ({recorder}) AND {e}."LineNumber" = t."LineNumber"
    AND {e}."Side" = {side} AND {e}."Slot" = {slot} AND {e}."RowMergedOn" = t.{MERGED_ON}"#,
                self.table.relation
            );
            let parts = ["Value_Guid", "Value_Type", "Value"].map(|column| format!("{e}.{}", ident(column)));
            fields.push(Field::composite(
                format!("ExtDimension{in_odata}{slot}"),
                format!("Субконто{in_1c}{slot}"),
                parts,
            ));
            fields.push(Field {
                origin: format!("ExtDimensionType{in_odata}{slot}"),
                name: format!("ВидСубконто{in_1c}{slot}"),
                kind: FieldKind::Reference(self.kinds.clone()),
                parts: vec![Expr::new(format!(r#"{e}."Kind_Key""#), "uuid")],
                is_in_key: false,
            });
        }
        (fields, joins)
    }

    /// For the register's own view.
    pub fn all_fields(&self) -> (Vec<Field>, String) {
        if self.register.column("RecordType").is_some() {
            return self.fields(r#"CASE t."RecordType" WHEN 'Debit' THEN 'Dr' ELSE 'Cr' END"#, ("", ""));
        }
        let [debit, credit] =
            SIDES.map(|(side, _, russian)| self.fields(&format!("'{side}'"), (side, russian)));
        ([debit.0, credit.0].concat(), debit.1 + &credit.1)
    }
}

impl Register {
    /// `None` for any other table, and for a register whose resources are not stored.
    pub fn of(
        table: &SourceTable,
        meaning: &Meaning,
        fields: &[Field],
        ext: Option<&ExtDimensions<'_>>,
    ) -> Option<Self> {
        let is_accounting = table.class() == "AccountingRegister";
        let recorder = table.key.iter().find(|name| ["Recorder", "Recorder_Key"].contains(&name.as_str()))?;
        let has_record_type = table.column("RecordType").is_some();
        if table.column("Period")?.ty != TIMESTAMP
            || meaning.has_balance && !is_accounting && !has_record_type
        {
            return None;
        }
        let find = |name: &str, side: &str| {
            let named = |origin: &str| fields.iter().find(|field| field.origin == origin);
            let is_declared =
                |origin: &String| meaning.properties.iter().any(|one| one.trim_end_matches("_Key") == origin);
            let sided = format!("{name}{side}");
            named(if is_accounting && is_declared(&sided) { &sided } else { name })
        };
        let is_number = |field: &Field| {
            ["numeric", "bigint", "integer", "smallint"].contains(&field.parts[0].ty.as_str())
        };
        let resources = meaning
            .resources
            .iter()
            .filter(|name| SIDES.iter().all(|(side, ..)| find(name, side).is_some_and(is_number)));
        let mut names: Vec<_> = meaning
            .dimensions
            .iter()
            .filter(|name| SIDES.iter().all(|(side, ..)| find(name, side).is_some()))
            .collect();
        names.sort_by_key(|name| *name != "Account");
        let mut register = Self {
            origin: table.origin.clone(),
            table: table.name.clone(),
            recorder: recorder.clone(),
            has_balance: meaning.has_balance,
            is_accounting,
            dimensions: Vec::new(),
            resources: resources.cloned().collect(),
            movements: Vec::new(),
            ext_table: ext.map(|ext| ext.table.name.clone()),
        };
        if register.resources.is_empty()
            || is_accounting && names.first().is_none_or(|name| *name != "Account")
        {
            return None;
        }
        for (side, record_type, _) in &SIDES[..if is_accounting { 2 } else { 1 }] {
            let unsided = |name: &&String| {
                let russian = words::field(table.class(), false, name);
                Some(Field { origin: (*name).clone(), name: russian, ..find(name, side)?.clone() })
            };
            let mut dimensions: Vec<_> = names.iter().filter_map(unsided).collect();
            let (ext_fields, joins) =
                ext.map(|ext| ext.fields(&format!("'{side}'"), ("", ""))).unwrap_or_default();
            let mut from = format!("FROM {} t{joins}\nWHERE t.{IS_DELETED} IS NOT TRUE", table.relation);
            if is_accounting {
                // An entry on an account outside the balance sheet can have one side only.
                from += &format!(" AND {} IS NOT NULL", dimensions[0].parts[0].sql);
                from.extend(has_record_type.then(|| format!(r#" AND t."RecordType" = '{record_type}'"#)));
                dimensions.splice(1..1, ext_fields);
            }
            let values = register.resources.iter().filter_map(|name| find(name, side));
            let amounts = values.map(|field| register.amount(&field.parts[0].sql, side)).collect();
            let parts = dimensions.iter().flat_map(|field| &field.parts).map(|part| part.sql.clone());
            register.movements.push(Rows { dimensions: parts.collect(), amounts, from });
            register.dimensions = dimensions;
        }
        let parts = register.dimensions.iter_mut().flat_map(|field| &mut field.parts);
        parts.enumerate().for_each(|(at, part)| part.sql = format!("g.d{at}"));
        Some(register)
    }

    fn amount(&self, value: &str, side: &str) -> Amount {
        let (value, zero) = (format!("{value}::numeric"), "0::numeric".to_owned());
        if self.has_balance && !self.is_accounting {
            let by_type = |receipt: &str, expense: &str| {
                format!(r#"CASE WHEN t."RecordType" = 'Expense' THEN {expense} ELSE {receipt} END"#)
            };
            let net = by_type(&value, &format!("-{value}"));
            Amount { plus: by_type(&value, &zero), minus: by_type(&zero, &value), net }
        } else if side == "Cr" {
            Amount { plus: zero, net: format!("-{value}"), minus: value }
        } else {
            Amount { plus: value.clone(), minus: zero, net: value }
        }
    }

    /// `d0`, `d1` and so on.
    pub fn dimension_names(&self) -> Vec<String> {
        (0..self.movements[0].dimensions.len()).map(|at| format!("d{at}")).collect()
    }

    /// The table of its monthly totals. A register with other fields gets another.
    pub fn totals_name(&self) -> String {
        let types = self.dimensions.iter().flat_map(|field| &field.parts).map(|part| part.ty.as_str());
        let sides = self.movements.iter().flat_map(|Rows { dimensions, amounts, from }| {
            dimensions
                .iter()
                .chain(amounts.iter().map(|amount| &amount.net))
                .chain([from])
                .map(String::as_str)
        });
        format!("pritok_monthly_{}", &sha256(Vec::from_iter(types.chain(sides)).join("\n"))[..12])
    }
}
