//! Leaving out the left joins that cannot change a result, as PostgreSQL does. A view can join dozens of tables for the
//! names of its references, and a mart uses few of them.

use std::collections::BTreeSet;

use crate::handlers::marts::query::{FromItem, JoinCondition, Token, conjuncts, split, unbracketed, visit};

/// The columns of each unique key of a table, by its schema and name. None for a view.
pub type UniqueKeys<'a> = &'a dyn Fn(&str, &str) -> Vec<Vec<String>>;

/// `used` are the query's expressions outside `FROM`.
pub fn without_unused<'a>(
    from: &'a FromItem,
    used: impl Iterator<Item = &'a [Token]>,
    keys: UniqueKeys<'_>,
) -> FromItem {
    let mut names = BTreeSet::new();
    used.for_each(|expr| add_names(expr, &mut names));
    prune(from, &mut names, keys)
}

/// All names count, so a column that is named as an alias only keeps a join that is not needed.
fn add_names<'a>(expr: &'a [Token], names: &mut BTreeSet<&'a str>) {
    visit(expr, &mut |token| {
        if let Token::Name(name) = token {
            names.insert(name);
        }
    });
}

/// From the last join to the first, since a later one can use an earlier one.
fn prune<'a>(from: &'a FromItem, used: &mut BTreeSet<&'a str>, keys: UniqueKeys<'_>) -> FromItem {
    let FromItem::Join { left, right, is_left, condition: JoinCondition::On(on) } = from else {
        return from.clone();
    };
    if let FromItem::Relation { schema, name, alias, columns } = &**right
        && *is_left
        && columns.is_empty()
        && !used.contains(alias.as_str())
        && keys(schema, name)
            .iter()
            .any(|key| !key.is_empty() && key.iter().all(|column| is_fixed(on, alias, column)))
    {
        return prune(left, used, keys);
    }
    add_names(on, used);
    let right = prune(right, used, keys).into();
    FromItem::Join {
        left: prune(left, used, keys).into(),
        right,
        is_left: *is_left,
        condition: JoinCondition::On(on.clone()),
    }
}

/// Whether the condition makes the column equal to one value that does not come from its own table.
fn is_fixed(condition: &[Token], alias: &str, column: &str) -> bool {
    let is_column = |side: &[Token]| matches!(unbracketed(side), [Token::Name(table), dot, Token::Name(name)] if table == alias && dot.is(".") && name == column);
    let is_one_value = |side: &[Token]| {
        let mut is_plain = true;
        visit(side, &mut |token| {
            is_plain &= !matches!(token, Token::Name(name) if name == alias)
                && !["ANY", "ALL", "COLLATE"].iter().any(|word| token.is(word))
        });
        is_plain
    };
    conjuncts(condition).into_iter().any(|part| match split(unbracketed(part), "=")[..] {
        [one, other] => is_column(one) && is_one_value(other) || is_column(other) && is_one_value(one),
        _ => false,
    })
}
