//! Reads of entity sets: pages, counts and direct keys.

mod condition;
mod options;
mod selection;
mod sums;
mod syntax;
pub(crate) mod virtual_tables;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;

use self::condition::{ALWAYS, Scope};
use self::selection::{Selection, Set};
pub(crate) use self::sums::SLOTS;
pub use self::sums::VirtualRow;
use crate::atom::Atom;
use crate::base::Base;
use crate::behaviour::Behaviour;
use crate::field::Form;
use crate::record::Record;
use crate::reply::{Outcome, Refusal, Reply};
use crate::request::{Request, RequestKind};

/// Enough for every worker of a client to page through a query of its own.
const REMEMBERED_QUERIES: usize = 16;

/// What the OData user gets for entries that they may not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restriction {
    /// Nothing: the entries look deleted, by key too.
    Hide,
    /// 401 for a read that matches any of them, unless it has `allowedOnly=true`, which hides them.
    Refuse,
}

pub(crate) type Forbidden = Box<dyn Fn(&Record) -> bool + Send>;

#[derive(Default)]
pub(crate) struct Reader {
    pub rows_scanned: u64,
    restrictions: HashMap<String, (Restriction, Forbidden)>,
    /// Query, version of the data it ran on, and result. Paging then costs the simulator one run of the
    /// query, though each page is charged for a run of its own.
    remembered: VecDeque<(String, u64, Arc<Selection>)>,
    pages_served: u64,
    /// Feeds of several entries.
    long_pages_served: u64,
}

fn has_year_before_1753(filter: &str) -> bool {
    filter.split("datetime'").skip(1).any(|date| date < "1753")
}

fn exceeds(amount: usize, limit: Option<usize>) -> bool {
    limit.is_some_and(|limit| amount > limit)
}

fn find_set<'a>(base: &'a Base, name: &str) -> Result<Set<'a>, Refusal> {
    // A set's name begins with that of its object.
    let prefixes = name.match_indices('_').map(|(at, _)| &name[..at]).chain([name]);
    let mut sets = prefixes
        .filter_map(|prefix| base.tables.get(prefix))
        .filter(|table| table.object.published)
        .flat_map(|table| {
            let collections = table.layout.collections.iter().map(Some);
            collections.chain([None]).map(move |collection| Set { table, collection })
        });
    sets.find(|set| set.layout().name == name).ok_or_else(|| Refusal::no_type(name))
}

impl Reader {
    pub fn restrict(&mut self, object: &str, restriction: Restriction, forbidden: Forbidden) {
        self.restrictions.insert(object.into(), (restriction, forbidden));
        self.remembered.clear();
    }

    pub fn lift_restrictions(&mut self) {
        self.restrictions.clear();
        self.remembered.clear();
    }

    pub fn read(&mut self, base: &Base, request: &Request, root: &str, behaviour: &Behaviour) -> Outcome {
        let counted = request.resource.strip_suffix("/$count");
        let path = counted.unwrap_or(&request.resource);
        let (name, key) = path.split_at(path.find(['(', '/']).unwrap_or(path.len()));
        let set = find_set(base, name)?;
        if let Some(call) = key.strip_prefix('/').filter(|_| request.kind() == RequestKind::VirtualTable) {
            return virtual_tables::answer(base, set.table, call, request, behaviour);
        }
        let is_plain_key = key.starts_with('(') && key.ends_with(')');
        if !(key.is_empty() || is_plain_key) || (counted.is_some() && !behaviour.count) {
            return Err(Refusal::unsupported(&request.resource));
        }
        if request.wants_json() && counted.is_none() {
            return Err(Refusal::unsupported("JSON для наборов сущностей"));
        }
        if behaviour.sql_server_dates && request.option("$filter").is_some_and(has_year_before_1753) {
            return Err(Refusal::new(500, -1, "Ошибка СУБД: значение даты вне допустимого диапазона"));
        }
        let out_of_memory = || Refusal::new(500, -1, behaviour.memory_message);
        let layout = set.layout();
        let shown = options::projection(request.option("$select").unwrap_or("*"), layout)?;
        let (skip, top) = (options::number(request, "$skip")?, options::number(request, "$top")?);
        let selection = self.selection(base, set, key, request)?;
        let total = selection.hits.len();
        let loads_too_much = exceeds(selection.loaded_rows.unwrap_or(0), behaviour.max_loaded_rows);
        if counted.is_some() {
            self.rows_scanned += selection.cost(total) as u64;
            if loads_too_much {
                return Err(out_of_memory());
            }
            return Ok(Reply::new(200, "text/plain;charset=utf-8", total.to_string()));
        }

        let inline_count = request.option("$inlinecount") == Some("allpages");
        let range = if inline_count && behaviour.inline_count_ignores_paging {
            0..total
        } else {
            let start = skip.unwrap_or(0).min(total);
            start..start + top.unwrap_or(total).min(total - start).min(behaviour.page_cap.unwrap_or(total))
        };
        self.rows_scanned += selection.cost(if inline_count { total } else { range.end }) as u64;
        if is_plain_key && total == 0 {
            return Err(Refusal::no_instance());
        }
        if loads_too_much || exceeds(range.len(), behaviour.max_page_entries) {
            return Err(out_of_memory());
        }
        self.pages_served += 1;
        let random = behaviour.tie_seed.map(|seed| Rng::with_seed(seed.rotate_left(32) ^ self.pages_served));
        let (mut atom, range) = if is_plain_key {
            (Atom::single(root, &base.config, behaviour), 0..1)
        } else {
            (Atom::feed(root, &base.config, behaviour), range)
        };
        let mut hits = selection.page(range, random);
        self.shorten(&mut hits, behaviour);
        for hit in hits {
            atom.projected_entry(layout, &shown, set.line(hit));
            if exceeds(atom.bytes(), behaviour.max_page_bytes) {
                return Err(out_of_memory());
            }
        }
        if inline_count && !is_plain_key {
            atom.count(total);
        }
        atom.finish()
    }

    fn shorten<T>(&mut self, page: &mut Vec<T>, behaviour: &Behaviour) {
        let Some(every) = behaviour.short_page_every.filter(|_| page.len() > 1) else { return };
        self.long_pages_served += 1;
        if self.long_pages_served.is_multiple_of(every) {
            let mut random = Rng::with_seed(self.long_pages_served);
            let at = random.usize(1..page.len());
            page.drain(at..if random.bool() { at + 1 } else { page.len() });
        }
    }

    fn selection(
        &mut self,
        base: &Base,
        set: Set,
        key: &str,
        request: &Request,
    ) -> Result<Arc<Selection>, Refusal> {
        let scope = Scope { config: &base.config, layout: set.layout() };
        let filter = request.option("$filter");
        let condition = match filter {
            _ if !key.is_empty() => scope.key(&syntax::key(key)?)?,
            Some(filter) => scope.filter(&syntax::filter(filter)?, "")?,
            None => ALWAYS,
        };
        let order_by = request.option("$orderby").filter(|_| !set.of_record_sets());
        let order = order_by.map(|text| options::order(text, scope.layout)).transpose()?.unwrap_or_default();
        let allowed_only = request.option("allowedOnly") == Some("true");

        // A sort order by references changes when their targets are renamed.
        let depends_on_others = order.iter().any(|column| {
            column.property.name != "Ref_Key"
                && matches!(column.property.form, Form::Guid | Form::CompositeValue)
        });
        let version = if depends_on_others { base.version } else { set.table.version };
        let query = format!("{}{key} {filter:?} {order_by:?} {allowed_only}", scope.layout.name);
        if let Some((.., selection)) = self.remembered.iter().find(|(q, v, _)| *q == query && *v == version) {
            return Ok(selection.clone());
        }

        let restriction = self.restrictions.get(&set.table.object.name);
        let forbidden = |entry: &Record| restriction.is_some_and(|(_, forbidden)| forbidden(entry));
        let refuses = !allowed_only && matches!(restriction, Some((Restriction::Refuse, _)));
        let selection = Arc::new(set.select(base, &condition, |entry| refuses || !forbidden(entry), &order));
        if refuses && selection.hits.iter().any(|(entry, _)| forbidden(entry)) {
            return Err(Refusal::new(401, 20, "Нарушение прав доступа"));
        }
        if request.kind() != RequestKind::KeyLookup {
            self.remembered.retain(|(known, ..)| *known != query);
            self.remembered.truncate(REMEMBERED_QUERIES - 1);
            self.remembered.push_front((query, version, selection.clone()));
        }
        Ok(selection)
    }
}
