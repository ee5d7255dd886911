//! From a parsed query to its plan.

use std::collections::{BTreeMap, BTreeSet};

use super::groups::{GroupPlanner, has_aggregate};
use super::joins::{JoinClause, JoinPlanner, all_of};
use super::model::{Branch, GroupStep, Input, JoinStep, Plan, Source, Stage};
use super::scope::{InputRows, Scope, ScopeInput};
use super::unused_joins::without_unused;
use crate::handlers::marts::names::ROW_ID;
use crate::handlers::marts::query::{
    Expr, FromItem, JoinCondition, Query, Select, Token, Unsupported, conjuncts, parse, sql, visit,
};
use crate::model::quote::ident;

/// Each use of a view or a CTE has its own state, so a short query could need thousands of tables.
const MAX_STATE_TABLES: usize = 200;

/// What the catalog says about the names in a query.
#[derive(Default)]
pub struct Known {
    /// By schema and name, with the names of their columns.
    pub relations: BTreeMap<(String, String), (Readable, Vec<String>)>,
    /// Of tables, by schema and name.
    pub unique_keys: BTreeMap<(String, String), Vec<Vec<String>>>,
    pub aggregates: BTreeSet<String>,
}

pub enum Readable {
    /// With its definition.
    View(String),
    /// `columns` are their names in the table that stores them.
    Stored { source: Source, columns: Vec<String>, key: Vec<String> },
}

struct StagePlanner<'a> {
    known: &'a Known,
    plan: Plan,
    tables: usize,
}

pub fn plan(query: &Query, known: &Known) -> Result<Plan, Unsupported> {
    let mut planner = StagePlanner { known, plan: Plan::default(), tables: 0 };
    let all: Vec<_> = (0..query.first().map_or(0, |select| select.outputs.len())).collect();
    planner.stage(query, &all)?;
    Ok(planner.plan)
}

impl StagePlanner<'_> {
    fn new_table(&mut self) -> Result<usize, Unsupported> {
        self.tables += 1;
        match self.tables > MAX_STATE_TABLES {
            true => Err(format!("more than {MAX_STATE_TABLES} joins, groupings and subqueries")),
            false => Ok(self.tables),
        }
    }

    /// Adds a stage with the `wanted` columns of the query, and returns its table.
    fn stage(&mut self, query: &Query, wanted: &[usize]) -> Result<usize, Unsupported> {
        let table = self.new_table()?;
        let branches = query.iter().map(|select| self.branch(select, wanted)).collect::<Result<_, _>>()?;
        self.plan.stages.push(Stage { table, width: wanted.len().max(1), types: Vec::new(), branches });
        Ok(table)
    }

    fn branch(&mut self, select: &Select, wanted: &[usize]) -> Result<Branch, Unsupported> {
        let (table, mut scope) = (self.new_table()?, Scope::default());
        let all: Vec<_> = (0..select.outputs.len()).collect();
        let needed = if select.is_distinct { &all } else { wanted };
        let select = &Select { from: self.needed_joins(select, needed), ..select.clone() };
        if let Some(from) = &select.from {
            self.add_inputs(from, &mut scope)?;
        }
        let outputs =
            needed.iter().filter_map(|at| select.outputs.get(*at)).map(|(output, _)| scope.resolve(output));
        let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        // A query such as `count(*)` needs no column of its input.
        if outputs.is_empty() {
            outputs.push(vec![Token::Word("true".to_owned())]);
        }

        let mut groups = Vec::new();
        let mut values: Vec<_> = outputs.iter().map(|output| sql(output)).collect();
        let mut all_outputs = select.outputs.iter().map(|(output, _)| output).chain([&select.order_by]);
        if !select.group_by.is_empty()
            || !select.having.is_empty()
            || all_outputs.any(|output| has_aggregate(output, &self.known.aggregates))
        {
            let group_by =
                select.group_by.iter().map(|key| scope.resolve(key)).collect::<Result<Vec<_>, _>>()?;
            let having = scope.resolve(&select.having)?;
            let dependent = dependent_columns(&scope, &group_by, outputs.iter().chain([&having]));
            let planner = GroupPlanner::new(&group_by, dependent, &self.known.aggregates);
            let (step, needed) = planner.plan(self.new_table()?, &outputs, &having)?;
            groups.push(step);
            values = needed;
        }
        if select.is_distinct {
            let mut kept: Vec<_> = wanted.iter().map(|at| format!("v{}", at + 1)).collect();
            kept.extend(kept.is_empty().then(|| "true".to_owned()));
            let (table, having) = (self.new_table()?, "true".to_owned());
            groups.push(GroupStep {
                table,
                key_width: outputs.len(),
                aggregates: Vec::new(),
                outputs: kept,
                having,
            });
        }
        Ok(Branch { join: self.join(table, select, scope, values)?, groups })
    }

    fn needed_joins(&self, select: &Select, needed: &[usize]) -> Option<FromItem> {
        let outputs = needed.iter().filter_map(|at| select.outputs.get(*at)).map(|(output, _)| output);
        let used = outputs.chain(&select.group_by).chain([&select.filter, &select.having]).map(Vec::as_slice);
        let keys = |schema: &str, name: &str| {
            self.known.unique_keys.get(&(schema.to_owned(), name.to_owned())).cloned().unwrap_or_default()
        };
        Some(without_unused(select.from.as_ref()?, used, &keys))
    }

    fn join(
        &mut self,
        table: usize,
        select: &Select,
        mut scope: Scope,
        values: Vec<String>,
    ) -> Result<JoinStep, Unsupported> {
        let mut joins = JoinPlanner::new(conditions(&mut scope, &select.filter)?);
        let clause = select.from.as_ref().map(|from| join_clause(from, &mut scope, &mut 0)).transpose()?;
        let tree = clause.map(|clause| joins.plan(clause, true)).transpose()?;

        // Only now is it known which columns of the subqueries are used.
        let mut inputs = Vec::new();
        for (at, input) in scope.inputs.into_iter().enumerate() {
            let (source, key) = match input.rows {
                InputRows::Stored { source, key, .. } => (source, key),
                InputRows::Nested { query, wanted } => {
                    (Source::Stage(self.stage(&query, &wanted)?), vec![ROW_ID.to_owned()])
                }
            };
            let lookups =
                joins.lookups.iter().filter(|(input, _)| *input == at).map(|(_, columns)| columns.clone());
            inputs.push(Input { source, key, lookups: lookups.collect() });
        }
        let (mut counts_if, filter): (Vec<_>, Vec<_>) =
            joins.filter.iter().cloned().partition(|condition| joins.reads_optional(condition));
        for &at in &joins.required {
            counts_if.push(vec![Token::Word(format!("t{at}.{} IS NOT NULL", ident(&inputs[at].key[0])))]);
        }
        Ok(JoinStep {
            table,
            inputs,
            tree,
            filter: all_of(&filter),
            counts_if: all_of(&counts_if),
            values,
            types: Vec::new(),
        })
    }

    fn add_inputs(&self, from: &FromItem, scope: &mut Scope) -> Result<(), Unsupported> {
        let (alias, renamed, mut columns, rows) = match from {
            FromItem::Join { left, right, .. } => {
                return self.add_inputs(left, scope).and_then(|()| self.add_inputs(right, scope));
            }
            FromItem::Subquery { query, alias, columns } => {
                let names =
                    query.iter().take(1).flat_map(|select| &select.outputs).map(|(_, name)| name.clone());
                (
                    alias,
                    columns,
                    names.collect(),
                    InputRows::Nested { query: query.clone(), wanted: Vec::new() },
                )
            }
            FromItem::Relation { schema, name, alias, columns } => {
                let found = self.known.relations.get(&(schema.clone(), name.clone()));
                let (readable, names) = found.ok_or_else(|| format!("the table {name}"))?;
                let rows = match readable {
                    Readable::View(definition) => {
                        let query = parse(definition)
                            .map_err(|construct| format!("{construct} in the view {name}"))?;
                        InputRows::Nested { query, wanted: Vec::new() }
                    }
                    Readable::Stored { key, .. } if key.is_empty() => {
                        return Err(format!("the table {name}, which has no primary key"));
                    }
                    Readable::Stored { source, columns, key } => InputRows::Stored {
                        source: source.clone(),
                        columns: columns.clone(),
                        key: key.clone(),
                    },
                };
                (alias, columns, names.clone(), rows)
            }
        };
        columns.iter_mut().zip(renamed).for_each(|(name, new): (&mut String, _)| name.clone_from(new));
        scope.inputs.push(ScopeInput { alias: alias.clone(), columns, rows });
        Ok(())
    }
}

fn conditions(scope: &mut Scope, condition: &[Token]) -> Result<Vec<Expr>, Unsupported> {
    conjuncts(condition).into_iter().map(|part| scope.resolve(part)).collect()
}

/// `next` is the number of the item's first input.
fn join_clause(from: &FromItem, scope: &mut Scope, next: &mut usize) -> Result<JoinClause, Unsupported> {
    let first = *next;
    let FromItem::Join { left, right, is_left, condition } = from else {
        *next += 1;
        return Ok(JoinClause::Input(first));
    };
    let left = join_clause(left, scope, next)?.into();
    let middle = *next;
    let right = join_clause(right, scope, next)?.into();
    let on = match condition {
        JoinCondition::On(condition) => conditions(scope, condition)?,
        JoinCondition::Using(names) => {
            // Where several inputs of a side have the column, an earlier USING has merged them into the first.
            let mut side = |mut inputs: std::ops::Range<usize>, name: &String| {
                let input = inputs.find(|at| scope.inputs[*at].columns.contains(name));
                scope.column(input.unwrap_or(usize::MAX), name)
            };
            let equal = |name| {
                Ok(vec![side(first..middle, name)?, Token::Word("=".to_owned()), side(middle..*next, name)?])
            };
            names.iter().map(equal).collect::<Result<_, Unsupported>>()?
        }
    };
    Ok(JoinClause::Join { left, right, is_left: *is_left, on })
}

/// The columns in these expressions whose table has its whole primary key in `GROUP BY`.
fn dependent_columns<'a>(
    scope: &Scope,
    group_by: &[Expr],
    used: impl Iterator<Item = &'a Expr>,
) -> Vec<Token> {
    let is_grouped = |input: usize| match &scope.inputs[input].rows {
        InputRows::Stored { key, .. } => {
            key.iter().all(|name| group_by.contains(&vec![Token::Column(input, name.clone())]))
        }
        InputRows::Nested { .. } => false,
    };
    let mut columns = Vec::new();
    for expr in used {
        visit(expr, &mut |token| {
            columns
                .extend(matches!(token, Token::Column(input, _) if is_grouped(*input)).then(|| token.clone()))
        });
    }
    columns
}
