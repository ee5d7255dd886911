//! The views and functions for the slices, balances and turnovers of a register.

use super::{Planner, SLICES, ShownTable, has_slices};
use crate::model::quote::{ident, literal};
use crate::views::fields::{FieldKind, TIMESTAMP};
use crate::views::object::{ObjectKind, ViewObject};
use crate::views::register::{PERIOD, Register};
use crate::views::sums::{self, Moments, Sum, Totals};

/// The key fields of an information register that are not its dimensions, in the order in which a slice compares them.
const OF_MOMENT: [&str; 3] = ["Period", "Recorder", "LineNumber"];

impl Planner<'_> {
    /// `own` is the register's own view.
    pub(super) fn slices(&self, shown: &ShownTable<'_>, own: &ViewObject) -> Vec<ViewObject> {
        let ShownTable { table, meaning, fields, names, joins, .. } = shown;
        if !has_slices(&table.origin, meaning)
            || table.column("Period").is_none_or(|period| period.ty != TIMESTAMP)
        {
            return Vec::new();
        }
        let key = || fields.iter().filter(|field| field.is_in_key);
        let dimensions = || key().filter(|field| !OF_MOMENT.contains(&field.origin.as_str()));
        let in_key =
            |origin: &str| key().find(|field| field.origin == origin).map(|field| &field.parts[0].sql);

        // A join with a grouping, because a mart can follow that and cannot follow DISTINCT ON.
        let ties = in_key("Recorder").map(|id| format!(" || {id}::text")).into_iter();
        let ties = String::from_iter(
            ties.chain(in_key("LineNumber").map(|line| format!(" || lpad({line}::text, 20, '0')"))),
        );
        let rank = if ties.is_empty() {
            PERIOD.to_owned()
        } else {
            format!("(to_char({PERIOD}, 'YYYYMMDDHH24MISS'){ties}) COLLATE \"C\"")
        };
        let is_dimension =
            |name: &&String| !OF_MOMENT.contains(&name.trim_end_matches("_Key").trim_end_matches("_Type"));
        let columns: Vec<_> =
            table.key.iter().filter(is_dimension).map(|name| format!("t.{}", ident(name))).collect();
        let (mut select, mut on) = (String::new(), String::new());
        for (at, column) in columns.iter().enumerate() {
            select += &format!("{column} AS d{at}, ");
            on += &format!("latest.d{at} = {column} AND ");
        }
        let group =
            if columns.is_empty() { String::new() } else { format!(" GROUP BY {}", columns.join(", ")) };
        let (relation, live) = (&table.relation, &table.live.condition);
        let latest = format!("SELECT {select}max({rank}) AS rank FROM {relation} t WHERE {live}{group}");
        let view = self.view_of(
            shown,
            SLICES,
            &format!("{relation} t\nJOIN ({latest}) latest ON {on}latest.rank = {rank}{joins}"),
            live,
        );

        let column = |origin: String| names.get(&origin).map(|name| ident(name));
        let distinct = dimensions().flat_map(|field| {
            let endings: &[&str] = match field.kind {
                FieldKind::Plain => &[""],
                FieldKind::Reference(_) => &["_Key"],
                FieldKind::Composite => &["_Key", "_Type", ""],
            };
            endings.iter().filter_map(|ending| column(format!("{}{ending}", field.origin)))
        });
        let distinct: Vec<_> = distinct.collect();
        let newest = ["Period", "Recorder_Key", "LineNumber"]
            .into_iter()
            .filter_map(|origin| column(origin.to_owned()));
        let order =
            Vec::from_iter(distinct.iter().cloned().chain(newest.map(|name| name + " DESC"))).join(", ");
        let (_, check) = self.name_and_check(SLICES, &table.origin, &Default::default());
        let rows = format!(
            "* FROM {} WHERE {} <= coalesce($1, 'infinity') ORDER BY {order}",
            own.relation(),
            column("Period".to_owned()).unwrap_or_default()
        );
        let rows = match distinct.is_empty() {
            true => format!("{rows} LIMIT 1"),
            false => format!("DISTINCT ON ({}) {rows}", distinct.join(", ")),
        };
        // A caller cannot name the check, which is in the warehouse's schema. So it is reached through the view.
        let check = if check.is_empty() {
            check
        } else {
            format!(" WHERE NOT EXISTS (SELECT FROM {} LIMIT 0)", view.relation())
        };
        let function = view.function_over(TIMESTAMP, format!("FROM (SELECT {rows}) t{check}"));
        vec![view, ViewObject { kind: ObjectKind::Inlined { over: own.relation() }, ..function }]
    }

    /// `totals` names the monthly totals that the register should have. They are used once they are built.
    pub(super) fn sums(
        &mut self,
        register: &Register,
        title: &str,
        totals: Option<&String>,
    ) -> Vec<ViewObject> {
        let (catalog, mut objects) = (self.catalog, Vec::new());
        let totals = totals.filter(|name| catalog.totals.contains(*name));
        let table = totals.map(|name| catalog.relation(name));
        let until =
            totals.map(|name| format!("{}({})", catalog.relation("pritok_totals_until"), literal(name)));
        let all = [Sum::Balance, Sum::Turnovers, Sum::BalanceAndTurnovers];
        for sum in all.into_iter().filter(|sum| register.has_balance || *sum == Sum::Turnovers) {
            let outputs = sums::outputs(catalog, register, sum);
            let (columns, given) =
                self.name_columns(&format!("{} {}", sum.schema(), register.origin), outputs.columns);
            let mistakable = given.mistakable.into_values().flatten().collect();
            let (name, check) = self.name_and_check(Sum::Turnovers.schema(), &register.origin, &mistakable);
            let from = |first, until: Option<&str>| {
                let totals = table.as_deref().zip(until).map(|(table, until)| Totals { table, until });
                let query =
                    sums::query(register, sum, Moments { first, last: "coalesce($2, 'infinity')" }, totals);
                format!(
                    "FROM ({}) g{}\nWHERE true{check}",
                    sums::without_turnover_only(catalog, register, sum, query),
                    outputs.joins
                )
            };
            let (schema, title) = (self.schema(sum.schema()), format!("{title}.{}", sum.schema()));
            let view = ViewObject { schema, name, title, columns, ..ViewObject::default() };
            if sum == Sum::Balance {
                let same_as = totals.map(|name| format!("{name}_plain"));
                let from_totals =
                    from(None, until.as_ref().map(|call| format!("(SELECT {call})")).as_deref());
                objects.push(ViewObject { from: from_totals, same_as: same_as.clone(), ..view.clone() });
                objects.extend(same_as.map(|name| ViewObject {
                    schema: catalog.schema.clone(),
                    name,
                    from: from(None, None),
                    stands_for: Some(view.relation()),
                    ..view.clone()
                }));
            }
            let (first, count) = if sum == Sum::Balance {
                ("coalesce($1, 'infinity')", 1)
            } else {
                ("coalesce($1, '-infinity')", 2)
            };
            let variables =
                until.as_ref().map(|call| format!("pritok_until timestamp := {call};")).unwrap_or_default();
            let (kind, from) = (ObjectKind::Definer { variables }, from(Some(first), Some("pritok_until")));
            objects.push(ViewObject { arguments: vec![TIMESTAMP; count], kind, from, ..view });
        }
        objects
    }
}
