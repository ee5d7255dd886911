//! The query options `$top`, `$skip`, `$orderby` and `$select`.

use super::selection::SortColumn;
use crate::layout::{Collection, Layout};
use crate::reply::Refusal;
use crate::request::Request;

pub(super) fn number(request: &Request, name: &str) -> Result<Option<usize>, Refusal> {
    let parsed = request.option(name).map(str::parse).transpose();
    parsed.map_err(|_| Refusal::bad_option(format!("Неверное значение параметра {name}")))
}

pub(super) fn order<'a>(text: &str, layout: &'a Layout) -> Result<Vec<SortColumn<'a>>, Refusal> {
    let column = |item: &str| {
        let (name, descending) = match item.split_whitespace().collect::<Vec<_>>()[..] {
            [name] | [name, "asc"] => (name, false),
            [name, "desc"] => (name, true),
            _ => return Err(Refusal::bad_option(format!("Неверное значение параметра $orderby: {text}"))),
        };
        Ok(SortColumn { property: layout.property(name)?, descending })
    };
    text.split(',').map(column).collect()
}

/// The part of `layout` that `$select` asks for.
pub(super) fn projection(text: &str, layout: &Layout) -> Result<Layout, Refusal> {
    let items: Vec<&str> = text.split(',').map(str::trim).collect();
    for &item in items.iter().filter(|item| !matches!(**item, "*" | "**")) {
        if let Some((collection, field)) = item.split_once('/') {
            layout.collection(collection)?.rows.property(field)?;
        } else if layout.collection(item).is_err() {
            layout.property(item)?;
        }
    }
    let asked = |name: &str| items.contains(&name) || items.contains(&"*");
    let mut shown = layout.clone();
    shown.properties.retain(|property| asked(&property.name) || items.contains(&"**"));
    shown.collections.retain_mut(|Collection { name, rows, .. }| {
        rows.properties.retain(|property| asked(name) || asked(&format!("{name}/{}", property.name)));
        !rows.properties.is_empty()
    });
    Ok(shown)
}
