//! 1C's own arithmetic for the virtual tables of registers: it goes through all rows, one by one.

use std::collections::BTreeMap;

use crate::base::Base;
use crate::field::{Field, Kind, Role};
use crate::layout::{Layout, RECORD_SET};
use crate::object::Class;
use crate::record::{EMPTY_GUID, Line, Record};
use crate::table::Table;

/// The properties of a row, as they are sent. A null is left out.
pub type VirtualRow = BTreeMap<String, String>;

pub(crate) const SLOTS: usize = 3;
const DECIMALS: usize = 9;

fn number(text: &str) -> i128 {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    format!("{whole}{fraction:0<DECIMALS$}").parse().unwrap_or_else(|_| panic!("{text} is not an amount"))
}

fn text(number: i128) -> String {
    let (size, one) = (number.abs(), 10_i128.pow(DECIMALS as u32));
    let text = format!("{}{}.{:0DECIMALS$}", if number < 0 { "-" } else { "" }, size / one, size % one);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// For each resource: the opening balance, the receipts or debits, and the expenses or credits.
type Sums = BTreeMap<VirtualRow, Vec<[i128; 3]>>;

pub(super) struct Register<'a> {
    pub base: &'a Base,
    pub table: &'a Table,
    pub keeps: &'a dyn Fn(Line) -> bool,
}

impl<'a> Register<'a> {
    pub fn layout(&self) -> &'a Layout {
        self.table.layout.collections.first().map_or(&self.table.layout, |rows| &rows.rows)
    }

    /// The inactive ones too.
    pub fn lines(&self) -> Vec<Line<'a>> {
        let of_entry = |owner: &'a Record| match self.table.object.has_recorder() {
            true => owner.rows(RECORD_SET).iter().map(|row| Line { owner, row }).collect(),
            false => vec![Line::entry(owner)],
        };
        self.table
            .entries
            .values()
            .flat_map(|entry| of_entry(entry))
            .filter(|line| (self.keeps)(*line))
            .collect()
    }

    fn active(&self) -> impl Iterator<Item = Line<'a>> {
        self.lines().into_iter().filter(|line| line.row.get("Active") != Some("false"))
    }

    pub fn row(&self, line: Line) -> VirtualRow {
        let values = self.layout().properties.iter().filter_map(|property| {
            Some((
                property.name.clone(),
                self.base.config.wire_value(line.holder(property), property)?.into_owned(),
            ))
        });
        values.collect()
    }

    fn fields(&self, role: Role) -> impl Iterator<Item = &'a Field> {
        self.table.object.fields.iter().filter(move |field| field.role == role)
    }

    fn account(&self, key: &VirtualRow) -> Option<&'a Record> {
        let Kind::Reference(chart) = &self.fields(Role::Dimension).next()?.kind else { return None };
        self.base.table(chart).with_first_key(key.get("Account_Key")?).next().map(|account| &**account)
    }

    /// The dimensions of one side of a row. `side` is empty where a row has only one.
    fn key(&self, row: &Record, side: &str, is_for_balance: bool) -> VirtualRow {
        let mut key = VirtualRow::new();
        for field in self.fields(Role::Dimension) {
            let own = field.suffixed(if field.split { side } else { "" }).properties();
            for (property, shown) in own.iter().zip(field.suffixed("").properties()) {
                let value = self.base.config.wire_value(row, property);
                key.insert(shown.name, value.map_or(property.empty_value().into(), Into::into));
            }
        }
        let kinds = self.account(&key).map_or(&[][..], |account| account.rows("ExtDimensionTypes"));
        for slot in (1..=SLOTS).filter(|_| self.table.object.class == Class::Accounting) {
            let is_dropped = is_for_balance
                && kinds.get(slot - 1).is_some_and(|kind| kind.get("TurnoversOnly") == Some("true"));
            for ending in ["", "_Type"].into_iter().filter(|_| !is_dropped) {
                let value = row.get(&format!("ExtDimension{side}{slot}{ending}"));
                key.extend(value.map(|value| (format!("ExtDimension{slot}{ending}"), value.to_owned())));
            }
        }
        key
    }

    /// Rows before `start` go to the opening balance, and rows after `end` are left out.
    fn sum(&self, start: &str, end: &str, is_for_balance: bool) -> Sums {
        let mut sums = Sums::new();
        for Line { row, .. } in self.active() {
            let period = row.get("Period").expect("a movement has a period");
            let sides: &[_] = match (self.table.object.class, row.get("RecordType")) {
                (Class::Accounting, None) => &[("Dr", 1), ("Cr", 2)],
                (_, Some("Expense" | "Credit")) => &[("", 2)],
                _ => &[("", 1)],
            };
            for &(side, column) in sides.iter().filter(|_| period < start || period <= end) {
                let key = self.key(row, side, is_for_balance);
                if key.get("Account_Key").is_some_and(|account| account == EMPTY_GUID) {
                    continue;
                }
                let totals = sums.entry(key).or_insert(vec![[0; 3]; self.fields(Role::Resource).count()]);
                for (field, totals) in self.fields(Role::Resource).zip(totals) {
                    let amount = row
                        .get(&format!("{}{}", field.name, if field.split { side } else { "" }))
                        .map_or(0, number);
                    if period >= start {
                        totals[column] += amount;
                    } else {
                        totals[0] += if column == 1 { amount } else { -amount };
                    }
                }
            }
        }
        sums
    }

    fn balance(&self, key: &VirtualRow, name: &str, net: i128) -> Vec<(String, i128)> {
        let mut values = vec![(name.to_owned(), net)];
        if self.table.object.class == Class::Accounting {
            let is_debit = match self.account(key).and_then(|account| account.get("Type")) {
                Some("Active") => true,
                Some("Passive") => false,
                _ => net > 0,
            };
            let (debit, credit) = if is_debit { (net, 0) } else { (0, -net) };
            values.extend([(format!("{name}Dr"), debit), (format!("{name}Cr"), credit)]);
        }
        values
    }

    fn turnovers(&self, [_, plus, minus]: [i128; 3]) -> Vec<(String, i128)> {
        let sides: &[_] = match self.table.object.class {
            Class::Accounting => &["TurnoverDr", "TurnoverCr"],
            Class::Balances => &["Receipt", "Expense"],
            _ => &[],
        };
        let sides = sides.iter().map(|side| (*side).to_owned()).zip([plus, minus]);
        sides.chain([("Turnover".to_owned(), plus - minus)]).collect()
    }

    /// `function` is `Balance`, `Turnovers` or `BalanceAndTurnovers`. A balance is at `start`. Rows of zeros are left out.
    pub fn totals(&self, function: &str, start: &str, end: &str) -> Vec<VirtualRow> {
        let end = if function == "Balance" { "" } else { end };
        let row = |(key, sums): (VirtualRow, Vec<[i128; 3]>)| {
            let mut values = Vec::new();
            for (field, sum @ [opening, plus, minus]) in self.fields(Role::Resource).zip(sums) {
                let own = match function {
                    "Balance" => self.balance(&key, "Balance", opening),
                    "Turnovers" => self.turnovers(sum),
                    _ => [
                        self.balance(&key, "OpeningBalance", opening),
                        self.turnovers(sum),
                        self.balance(&key, "ClosingBalance", opening + plus - minus),
                    ]
                    .concat(),
                };
                values.extend(
                    own.into_iter().map(|(ending, value)| (format!("{}{ending}", field.name), value)),
                );
            }
            let is_zero = values.iter().all(|(_, value)| *value == 0);
            (!is_zero).then(|| {
                key.into_iter().chain(values.into_iter().map(|(name, value)| (name, text(value)))).collect()
            })
        };
        self.sum(start, end, function != "Turnovers").into_iter().filter_map(row).collect()
    }

    /// The latest row of each combination of dimensions.
    pub fn slice_last(&self, moment: &str) -> Vec<VirtualRow> {
        let mut latest = BTreeMap::<_, Line>::new();
        for line in self.active().filter(|line| line.row.get("Period") <= Some(moment)) {
            let kept = latest.entry(self.key(line.row, "", false)).or_insert(line);
            if line.row.get("Period") >= kept.row.get("Period") {
                *kept = line;
            }
        }
        latest.into_values().map(|line| self.row(line)).collect()
    }
}
