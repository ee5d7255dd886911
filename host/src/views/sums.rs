//! The SQL of balances and turnovers, with 1C's bounds: a balance leaves out its moment, and a turnover includes both of
//! its ends. No I/O.
//!
//! Monthly totals hold the turnovers of each month and the balances at its end. They are used only for the months before
//! the first one that has changed since they were made, so a result never depends on how current they are.

use super::catalog::Catalog;
use super::fields::{Expr, FieldKind, Outputs};
use super::register::{Amount, PERIOD, Register, Rows};
use super::words;
use crate::model::REF_KEY;
use crate::model::quote::ident;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sum {
    Balance,
    Turnovers,
    BalanceAndTurnovers,
}

/// SQL for two moments. A balance uses only the first, and without it covers all rows.
#[derive(Debug, Clone, Copy)]
pub struct Moments<'a> {
    pub first: Option<&'a str>,
    pub last: &'a str,
}

#[derive(Debug, Clone, Copy)]
pub struct Totals<'a> {
    /// Quoted.
    pub table: &'a str,
    /// SQL for the first month that cannot be used.
    pub until: &'a str,
}

/// Rows, and the values that each resource takes from them.
pub type Summand = (Rows, fn(&Amount) -> Vec<String>);

impl Sum {
    pub fn schema(self) -> &'static str {
        match self {
            Self::Balance => "Остатки",
            Self::Turnovers => "Обороты",
            Self::BalanceAndTurnovers => "ОстаткиИОбороты",
        }
    }
}

pub fn movements_where(register: &Register, condition: &str) -> Vec<Rows> {
    let narrowed = |rows: &Rows| Rows { from: format!("{} AND {condition}", rows.from), ..rows.clone() };
    register.movements.iter().map(narrowed).collect()
}

fn between(register: &Register, from: &str, until: &str) -> Vec<Rows> {
    movements_where(register, &format!("{PERIOD} >= {from} AND {PERIOD} < {until}"))
}

/// The columns of the totals are the dimensions, and for resource N the two values `aN_0` and `aN_1`.
pub fn totals_where(register: &Register, table: &str, condition: &str) -> Rows {
    let amount = |at| Amount {
        plus: format!("a{at}_0"),
        minus: format!("a{at}_1"),
        net: format!("(a{at}_0 - a{at}_1)"),
    };
    let amounts = (0..register.resources.len()).map(amount).collect();
    Rows { dimensions: register.dimension_names(), amounts, from: format!("FROM {table} WHERE {condition}") }
}

/// The balances at the end of the last month before `month` that has movements.
pub fn balances_before(register: &Register, table: &str, month: &str) -> Rows {
    let last = format!("SELECT max(month) FROM {table} WHERE NOT is_balance AND month < {month}");
    totals_where(register, table, &format!("is_balance AND month = ({last})"))
}

/// The rows to add, and the rows to subtract.
fn before(register: &Register, moment: Option<&str>, totals: Option<Totals<'_>>) -> [Vec<Rows>; 2] {
    let Some(Totals { table, until }) = totals else {
        let condition = moment.map_or("true".to_owned(), |moment| format!("{PERIOD} < {moment}"));
        return [movements_where(register, &condition), Vec::new()];
    };
    // From the nearer end of the moment's month.
    let month = moment.map_or(until.to_owned(), |at| {
        format!("least(date_trunc('month', {at} + interval '15 days'), {until})")
    });
    let mut added = between(register, &month, moment.unwrap_or("'infinity'"));
    added.push(balances_before(register, table, &month));
    [added, moment.map(|moment| between(register, moment, &month)).unwrap_or_default()]
}

fn within(register: &Register, first: &str, last: &str, totals: Option<Totals<'_>>) -> Vec<Rows> {
    let up_to_last =
        |from: &str| movements_where(register, &format!("{PERIOD} >= {from} AND {PERIOD} <= {last}"));
    let Some(Totals { table, until }) = totals else { return up_to_last(first) };
    // The whole months. If there are none, both are the end of the first piece.
    let after_last = format!("({last} + interval '1 microsecond')");
    let start = format!(
        "least(date_trunc('month', {first} - interval '1 microsecond') + interval '1 month', {after_last})"
    );
    let end = format!("greatest({start}, least(date_trunc('month', {last} + interval '1 second'), {until}))");
    let months =
        totals_where(register, table, &format!("NOT is_balance AND month >= {start} AND month < {end}"));
    [between(register, first, &start), vec![months], up_to_last(&end)].concat()
}

/// A query for the dimensions `dN`, and for value K of resource N as `aN_K`. `extra` is one more expression to group by,
/// which comes first as `extra`.
pub fn grouped(register: &Register, summands: &[Summand], extra: Option<&str>, keeps_zeros: bool) -> String {
    let mut sums = Vec::new();
    let select = |(rows, values): &Summand| {
        let dimensions = rows.dimensions.iter().enumerate().map(|(at, sql)| (sql.clone(), format!("d{at}")));
        let amounts = rows.amounts.iter().enumerate().flat_map(|(at, amount)| {
            values(amount).into_iter().enumerate().map(move |(place, sql)| (sql, format!("a{at}_{place}")))
        });
        let amounts: Vec<_> = amounts.collect();
        sums = amounts.iter().map(|(_, name)| name.clone()).collect();
        let columns = extra
            .map(|sql| (sql.to_owned(), "extra".to_owned()))
            .into_iter()
            .chain(dimensions)
            .chain(amounts);
        format!(
            "SELECT {} {}",
            Vec::from_iter(columns.map(|(sql, name)| format!("{sql} AS {name}"))).join(", "),
            rows.from
        )
    };
    let rows = Vec::from_iter(summands.iter().map(select)).join("\nUNION ALL ");
    let keys: Vec<_> =
        extra.map(|_| "extra".to_owned()).into_iter().chain(register.dimension_names()).collect();
    let totals = sums.iter().map(|name| format!("coalesce(sum({name}), 0) AS {name}"));
    let mut query = format!(
        "SELECT {} FROM ({rows}) summed",
        Vec::from_iter(keys.iter().cloned().chain(totals)).join(", ")
    );
    if !keys.is_empty() {
        query += &format!("\nGROUP BY {}", keys.join(", "));
    }
    let not_zero = Vec::from_iter(sums.iter().map(|name| format!("sum({name}) <> 0"))).join(" OR ");
    query + &format!("\nHAVING {}", if keeps_zeros { "count(*) > 0" } else { &not_zero })
}

pub fn with_values(rows: Vec<Rows>, values: fn(&Amount) -> Vec<String>) -> Vec<Summand> {
    rows.into_iter().map(|rows| (rows, values)).collect()
}

pub fn both_sides(amount: &Amount) -> Vec<String> {
    vec![amount.plus.clone(), amount.minus.clone()]
}

/// As [`grouped`] gives them. The values are: the balance; the two sides; or the opening balance and the two sides.
pub fn query(
    register: &Register,
    sum: Sum,
    Moments { first, last }: Moments<'_>,
    totals: Option<Totals<'_>>,
) -> String {
    const ZERO: &str = "0::numeric";
    let ([added, subtracted], during) = (
        before(register, first, totals),
        within(register, first.unwrap_or("'-infinity'::timestamp"), last, totals),
    );
    let summands = match sum {
        Sum::Balance => [
            with_values(added, |amount| vec![amount.net.clone()]),
            with_values(subtracted, |amount| vec![format!("-({})", amount.net)]),
        ]
        .concat(),
        Sum::Turnovers => with_values(during, both_sides),
        Sum::BalanceAndTurnovers => [
            with_values(added, |amount| vec![amount.net.clone(), ZERO.into(), ZERO.into()]),
            with_values(subtracted, |amount| vec![format!("-({})", amount.net), ZERO.into(), ZERO.into()]),
            with_values(during, |amount| [vec![ZERO.into()], both_sides(amount)].concat()),
        ]
        .concat(),
    };
    grouped(register, &summands, None, false)
}

fn chart_of(register: &Register) -> Option<&str> {
    match register.dimensions.first().map(|account| &account.kind) {
        Some(FieldKind::Reference(chart)) if register.is_accounting => chart.as_deref(),
        _ => None,
    }
}

/// 1C keeps no balances by the sub-conto that an account has only for turnovers, so those are summed together.
pub fn without_turnover_only(catalog: &Catalog, register: &Register, sum: Sum, query: String) -> String {
    let chart = chart_of(register).and_then(|chart| catalog.target(chart));
    let kinds = chart.and_then(|chart| catalog.tables.get(&format!("{}_ExtDimensionTypes", chart.origin)));
    let is_usable = |columns: [&str; 3]| {
        kinds.is_some_and(|kinds| columns.iter().all(|name| kinds.column(name).is_some()))
    };
    let Some(kinds) = kinds.filter(|_| is_usable(["LineNumber", "ExtDimensionType_Key", "TurnoversOnly"]))
    else {
        return query;
    };
    if sum == Sum::Turnovers || register.ext_table.is_none() {
        return query;
    }
    let (mut dimensions, mut from) = (Vec::new(), format!("FROM ({query}) g"));
    for field in &register.dimensions {
        let of_kind = field.origin.strip_prefix("ExtDimensionType");
        let slot = of_kind.or(field.origin.strip_prefix("ExtDimension"));
        let kept = |sql: &String| {
            slot.map_or(sql.clone(), |slot| {
                format!(r#"CASE WHEN k{slot}."TurnoversOnly" IS NOT TRUE THEN {sql} END"#)
            })
        };
        dimensions.extend(field.parts.iter().map(|part| kept(&part.sql)));
        if let Some(slot) = of_kind {
            from += &format!(
                r#"
LEFT JOIN (SELECT t.* FROM {} t{} WHERE {}) k{slot} ON k{slot}."Ref_Key" = g.d0 AND k{slot}."LineNumber" = {slot}
    AND k{slot}."ExtDimensionType_Key" = {}"#,
                kinds.relation, kinds.live.join, kinds.live.condition, field.parts[0].sql
            );
        }
    }
    let amount = |at| Amount { net: format!("a{at}_0"), plus: format!("a{at}_1"), minus: format!("a{at}_2") };
    let rows = Rows { dimensions, amounts: (0..register.resources.len()).map(amount).collect(), from };
    let summand: Summand = match sum {
        Sum::Balance => (rows, |amount| vec![amount.net.clone()]),
        _ => (rows, |amount| [vec![amount.net.clone()], both_sides(amount)].concat()),
    };
    grouped(register, &[summand], None, false)
}

/// With 1C's names, over the rows `g` of a [`query`].
pub fn outputs(catalog: &Catalog, register: &Register, sum: Sum) -> Outputs {
    let mut outputs = Outputs::of(catalog, words::split(&register.origin).0, &register.dimensions);
    let chart = chart_of(register).and_then(|chart| catalog.target(chart));
    let chart = chart.filter(|chart| chart.column("Type").is_some() && sum != Sum::Turnovers);
    outputs.joins.extend(
        chart.map(|chart| {
            format!("\nLEFT JOIN {} account ON account.{} = g.d0", chart.relation, ident(REF_KEY))
        }),
    );
    let account_type = if chart.is_some() { r#"account."Type""# } else { "NULL::text" };
    for (at, resource) in register.resources.iter().enumerate() {
        let value = |place| format!("g.a{at}_{place}");
        let balance = |name: &str, net: String| {
            let mut columns = vec![(name.to_owned(), net.clone())];
            // Without the account's type, the side of its balance is not known.
            let on_side = |own: &str, other: &str, net: String| {
                format!(
                    "CASE {account_type} WHEN '{own}' THEN {net} WHEN '{other}' THEN 0 WHEN 'ActivePassive' THEN greatest({net}, 0) END"
                )
            };
            if register.is_accounting {
                columns.push((format!("{name}Дт"), on_side("Active", "Passive", net.clone())));
                columns.push((format!("{name}Кт"), on_side("Passive", "Active", format!("-({net})"))));
            }
            columns
        };
        let turnovers = |plus: String, minus: String| {
            let sides = if register.is_accounting {
                ["ОборотДт", "ОборотКт"]
            } else {
                ["Приход", "Расход"]
            };
            let mut columns = vec![("Оборот".to_owned(), format!("{plus} - {minus}"))];
            columns.extend(
                sides.map(str::to_owned).into_iter().zip([plus, minus]).filter(|_| register.has_balance),
            );
            columns
        };
        let columns = match sum {
            Sum::Balance => balance("Остаток", value(0)),
            Sum::Turnovers => turnovers(value(0), value(1)),
            Sum::BalanceAndTurnovers => [
                balance("НачальныйОстаток", value(0)),
                turnovers(value(1), value(2)),
                balance("КонечныйОстаток", format!("{} + {} - {}", value(0), value(1), value(2))),
            ]
            .concat(),
        };
        for (ending, sql) in columns {
            outputs.add(
                format!("{resource}_{ending}"),
                format!("{resource}{ending}"),
                Expr::new(sql, "numeric"),
            );
        }
    }
    outputs
}
