//! From the sources' names to PostgreSQL's.

use std::collections::{HashMap, HashSet};

use md5::{Digest, Md5};

use super::table::SERVICE_COLUMNS;

pub const MAX_NAME_BYTES: usize = 63;
const STEM_BYTES: usize = 58;

/// The staging tables' own columns.
pub const STAGE_ENTRY: &str = "pritok_entry";
pub const STAGE_KIND: &str = "pritok_kind";

/// The service tables that cdc-1c has too. The names of all others begin with `pritok_`.
pub const SERVICE_TABLES: [&str; 4] =
    ["handlers_1c", "metadata_objects_1c", "replicator_1c_log", "writes_in_process_1c"];

const RESERVED: [&str; 9] = ["", "ctid", "xmin", "xmax", "cmin", "cmax", "tableoid", STAGE_ENTRY, STAGE_KIND];

/// The letters from а to я, without ё, which Unicode keeps apart.
const LATIN: [&str; 32] = [
    "a", "b", "v", "g", "d", "e", "zh", "z", "i", "j", "k", "l", "m", "n", "o", "p", "r", "s", "t", "u", "f",
    "kh", "ts", "ch", "sh", "sch", "", "y", "", "e", "yu", "ya",
];

fn transliterate(name: &str) -> String {
    let mut latin = String::with_capacity(name.len());
    for letter in name.chars() {
        let (spelling, capital) = match letter {
            'а'..='я' => (LATIN[letter as usize - 'а' as usize], false),
            'А'..='Я' => (LATIN[letter as usize - 'А' as usize], true),
            'ё' | 'Ё' => ("yo", letter == 'Ё'),
            other => {
                latin.push(other);
                continue;
            }
        };
        let start = latin.len();
        latin.push_str(spelling);
        if let Some(first) = latin.get_mut(start..=start).filter(|_| capital) {
            first.make_ascii_uppercase();
        }
    }
    latin
}

/// The name that a table or column gets unless another already has it.
pub fn database_name(origin: &str) -> String {
    let latin = transliterate(origin);
    if latin.len() > MAX_NAME_BYTES || is_reserved(&latin) { with_hash(&latin, &latin) } else { latin }
}

pub fn is_service_table(name: &str) -> bool {
    SERVICE_TABLES.contains(&name)
        || ["migration_tables", "migration_state"].contains(&name)
        || name.starts_with("pritok_")
}

fn is_reserved(name: &str) -> bool {
    RESERVED.contains(&name) || SERVICE_COLUMNS.iter().any(|(service, _)| *service == name)
}

fn with_hash(stem: &str, hashed: &str) -> String {
    let digest = Md5::digest(hashed);
    format!("{}_{}", &stem[..stem.floor_char_boundary(STEM_BYTES)], hex::encode(&digest[..2]))
}

/// `name` followed by `suffix`, cut so that PostgreSQL keeps the suffix.
pub fn with_suffix(name: &str, suffix: &str) -> String {
    format!("{}{suffix}", &name[..name.floor_char_boundary(MAX_NAME_BYTES.saturating_sub(suffix.len()))])
}

/// The names given within one scope: a schema's tables, or a table's columns.
#[derive(Debug, Default)]
pub struct NameScope {
    given: HashMap<String, String>,
    taken: HashSet<String>,
}

impl NameScope {
    pub fn remember(&mut self, origin: String, name: String) {
        self.taken.insert(name.clone());
        self.given.insert(origin, name);
    }

    pub fn get(&self, origin: &str) -> Option<&str> {
        self.given.get(origin).map(String::as_str)
    }

    /// Each origin with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.given.iter().map(|(origin, name)| (origin.as_str(), name.as_str()))
    }

    pub fn holds(&self, name: &str) -> bool {
        self.taken.contains(name)
    }

    /// The name that `origin` has, or else a free one, which it then keeps.
    pub fn name(&mut self, origin: &str) -> String {
        match self.get(origin) {
            Some(name) => name.to_owned(),
            None => self.claim(origin, database_name(origin), &transliterate(origin)),
        }
    }

    /// The same for a name that keeps its letters, and is cut as PostgreSQL would cut it.
    pub fn verbatim_name(&mut self, origin: &str) -> String {
        match self.get(origin) {
            Some(name) => name.to_owned(),
            None if is_reserved(origin) => self.claim(origin, with_hash(origin, origin), origin),
            None => self.claim(origin, with_suffix(origin, ""), origin),
        }
    }

    fn claim(&mut self, origin: &str, mut name: String, stem: &str) -> String {
        let mut hashed = origin.to_owned();
        while self.holds(&name) {
            name = with_hash(stem, &hashed);
            hashed.push('#');
        }
        self.remember(origin.to_owned(), name.clone());
        name
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn letters_follow_the_table() {
        for (origin, name) in [
            ("абвгдеёжзийклмнопрстуфхцчшщъыьэюя", "abvgdeyozhzijklmnoprstufkhtschshschyeyuya"),
            ("Catalog_ЖёлтыеЩёткиЮЯ", "Catalog_ZhyoltyeSchyotkiYuYa"),
            ("ОБЪЁМ_Key", "OBYoM_Key"),
            ("Рахунок_і", "Rakhunok_і"),
        ] {
            assert_eq!(database_name(origin), name);
        }
    }

    #[test]
    fn long_and_reserved_names_get_the_hash_of_their_transliteration() {
        assert_eq!(database_name(&"я".repeat(32)), format!("{}_2a1b", "ya".repeat(29)));
        assert_eq!(database_name(&"a".repeat(63)), "a".repeat(63));
        assert_eq!(database_name("мергед_он"), "merged_on_eff2");
    }

    #[test]
    fn on_a_collision_the_later_name_gets_the_hash_of_its_own_name() {
        let mut scope = NameScope::default();
        assert_eq!(scope.name("Объем"), "Obem");
        assert_eq!(scope.name("Обем"), "Obem_98f9");
        assert_eq!(scope.name("Объем"), "Obem");
    }

    proptest! {
        #[test]
        fn different_origins_get_different_legal_names(origins in prop::collection::hash_set("[еэъьі]{0,70}", 0..60)) {
            let mut scope = NameScope::default();
            let names: HashSet<_> = origins.iter().map(|origin| scope.name(origin)).collect();
            prop_assert_eq!(names.len(), origins.len());
            prop_assert!(names.iter().all(|name| (1..=MAX_NAME_BYTES).contains(&name.len())));
        }
    }
}
