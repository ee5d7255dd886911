//! The names of views and of their columns. No I/O.
//!
//! PostgreSQL reads a name without quotes in small Latin letters, and cuts it to 63 bytes. A view gets exactly that
//! name, so that it works as it is typed. Names that would then be equal are shortened word by word instead.

use std::collections::{BTreeMap, HashMap, HashSet};

use md5::{Digest, Md5};

use crate::model::{MAX_NAME_BYTES, sha256, with_suffix};

/// No name that PostgreSQL has cut is as short as this.
const SHORT_BYTES: usize = 60;

#[derive(Debug, Clone)]
pub struct WantedName {
    /// What the name is stored under.
    pub origin: String,
    pub name: String,
    /// For when another has exactly the same name.
    pub qualified: String,
}

/// By the MD5 of a long name that PostgreSQL would take for another: the name to use in its place.
pub type Mistakable = BTreeMap<String, String>;

#[derive(Debug, Default)]
pub struct GivenNames {
    /// By origin.
    pub names: HashMap<String, String>,
    /// By the origin of the name that they would be taken for.
    pub mistakable: HashMap<String, Mistakable>,
}

/// The stored names, by scope and origin. A name that was given once stays.
#[derive(Debug, Default)]
pub struct NameStore {
    pub stored: HashMap<String, HashMap<String, String>>,
    /// Scope, origin and name of those that must still be saved.
    pub new: Vec<(String, String, String)>,
}

fn as_read(name: &str) -> String {
    with_suffix(&name.to_ascii_lowercase(), "")
}

impl NameStore {
    /// With `stores_all` off, a short name that nothing else wants is not stored.
    pub fn give(&mut self, scope: &str, wanted: &[WantedName], stores_all: bool) -> GivenNames {
        let stored = self.stored.get(scope);
        let given = choose(stored.unwrap_or(&HashMap::new()), wanted);
        let is_new = |one: &&WantedName| {
            let is_plain = one.name.len() <= SHORT_BYTES && given.names[&one.origin] == as_read(&one.name);
            (stores_all || !is_plain) && stored.is_none_or(|stored| !stored.contains_key(&one.origin))
        };
        for WantedName { origin, .. } in Vec::from_iter(wanted.iter().filter(is_new)) {
            let name = &given.names[origin];
            self.stored.entry(scope.to_owned()).or_default().insert(origin.clone(), name.clone());
            self.new.push((scope.to_owned(), origin.clone(), name.clone()));
        }
        given
    }
}

fn choose(stored: &HashMap<String, String>, wanted: &[WantedName]) -> GivenNames {
    let mut uses: HashMap<String, usize> = HashMap::new();
    wanted.iter().for_each(|one| *uses.entry(one.name.to_ascii_lowercase()).or_default() += 1);
    let mut groups: BTreeMap<String, Vec<(&str, &str)>> = BTreeMap::new();
    for one in wanted {
        let name = if uses[&one.name.to_ascii_lowercase()] > 1 { &one.qualified } else { &one.name };
        groups.entry(as_read(name)).or_default().push((name, &one.origin));
    }
    let (mut given, mut taken) =
        (GivenNames::default(), HashSet::<String>::from_iter(stored.values().cloned()));
    for (cut, group) in &groups {
        // A document comes before its table parts, and a field before its `_Ссылка`.
        let is_head = |name: &str| {
            let mut others = group.iter().filter(|(other, _)| *other != name);
            name.len() <= MAX_NAME_BYTES || others.all(|(other, _)| other.starts_with(name))
        };
        for &(name, origin) in group {
            let chosen = match stored.get(origin) {
                Some(chosen) => chosen.clone(),
                None if is_head(name) && !taken.contains(cut) => cut.clone(),
                None => free_name(name, origin, |name| taken.contains(name) || groups.contains_key(name)),
            };
            taken.insert(chosen.clone());
            given.names.insert(origin.to_owned(), chosen);
        }
        let Some((_, owner)) = group.iter().find(|(_, origin)| given.names[*origin] == *cut) else {
            continue;
        };
        for (name, origin) in
            group.iter().filter(|(name, origin)| origin != owner && name.len() > MAX_NAME_BYTES)
        {
            let digest = hex::encode(Md5::digest(name.to_ascii_lowercase()));
            given
                .mistakable
                .entry((*owner).to_owned())
                .or_default()
                .insert(digest, given.names[*origin].clone());
        }
    }
    given
}

fn free_name(name: &str, origin: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let (mut free, mut hash) = (shorten(name, SHORT_BYTES), origin.to_owned());
    while is_taken(&free) {
        hash = sha256(hash);
        free = format!("{}_{}", shorten(name, SHORT_BYTES - 5), &hash[..4]);
    }
    free
}

/// Cuts words, from the first on, until the name fits. Similar names differ at their end, so that is cut last.
fn shorten(name: &str, bytes: usize) -> String {
    let mut starts: Vec<_> =
        name.match_indices(|one: char| one.is_uppercase() || one == '_').map(|(at, _)| at).collect();
    let end_at = name.rfind('_').or(starts.last().copied()).unwrap_or(0);
    starts.insert(0, 0);
    starts.dedup();
    let ends = starts.iter().skip(1).copied().chain([name.len()]);
    let mut words: Vec<_> =
        starts.iter().zip(ends).map(|(&start, end)| (start >= end_at, &name[start..end])).collect();
    let mut length = name.len();
    for (is_end, letters) in
        [(false, 4), (false, 3), (false, 2), (true, 4), (false, 1), (true, 3), (true, 2), (true, 1)]
    {
        for (_, word) in words.iter_mut().filter(|(of_end, _)| *of_end == is_end) {
            if let Some((at, _)) = word.char_indices().nth(letters).filter(|_| length > bytes) {
                length -= word.len() - at;
                *word = &word[..at];
            }
        }
    }
    let short = String::from_iter(words.into_iter().map(|(_, word)| word)).to_ascii_lowercase();
    short[short.ceil_char_boundary(short.len().saturating_sub(bytes))..].to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LONG: &str = "РаспределениеРасходовБудущихПериодов";

    fn give(store: &mut NameStore, names: &[impl AsRef<str>]) -> Vec<String> {
        let wanted =
            |name: &str| WantedName { origin: name.into(), name: name.into(), qualified: name.into() };
        let given = store.give("", &Vec::from_iter(names.iter().map(|name| wanted(name.as_ref()))), false);
        names.iter().map(|name| given.names[name.as_ref()].clone()).collect()
    }

    #[test]
    fn a_name_is_the_one_that_postgresql_reads() {
        assert_eq!(
            give(&mut NameStore::default(), &["ЗаказEDI", LONG]),
            ["Заказedi", "РаспределениеРасходовБудущихПер"]
        );
    }

    #[test]
    fn of_names_that_differ_past_the_cut_only_the_owner_keeps_it() {
        let names = ["_Затраты", "", "_Статьи"].map(|part| format!("{LONG}{part}"));
        let expected = [
            "РаспРасхБудуПериодов_Затраты",
            "РаспределениеРасходовБудущихПер",
            "РаспРасхБудущихПериодов_Статьи",
        ];
        assert_eq!(give(&mut NameStore::default(), &names), expected);
        let sums = ["Приход", "Расход"].map(|sum| format!("{LONG}{sum}"));
        assert_eq!(
            give(&mut NameStore::default(), &sums),
            ["РаспРасхБудущихПериодовПриход", "РаспРасхБудущихПериодовРасход"]
        );
    }

    proptest! {
        #[test]
        fn names_are_distinct_and_stay_when_others_come(
            names in prop::collection::hash_set("(Длинное){4,5}(_?[АБaA][аб]{0,9}){0,3}", 1..30)
        ) {
            let (names, mut store) = (Vec::from_iter(names), NameStore::default());
            let long = |name: &&String| name.len() > SHORT_BYTES;
            let early: Vec<_> = names.iter().take(names.len() / 2).filter(long).collect();
            let before = give(&mut store, &early);
            let all = give(&mut store, &names);
            prop_assert_eq!(before, give(&mut store, &early));
            prop_assert_eq!(all.iter().collect::<HashSet<_>>().len(), names.len());
            prop_assert!(all.iter().all(|name| *name == as_read(name)));
        }
    }
}
