//! The name of a table's topic, and the SQL for its messages. No I/O.

use crate::config::is_topic_letter;
use crate::handlers::outputs::receiver::VERSION;
use crate::handlers::outputs::source::SourceTable;
use crate::model::quote::ident;
use crate::model::{database_name, sha256};

/// A name that Kafka would refuse is written in Latin letters. A hash then keeps it apart from other tables.
pub fn topic_name(prefix: &str, table: &str) -> String {
    if table.chars().all(is_topic_letter) {
        return format!("{prefix}.{table}");
    }
    format!(
        "{prefix}.{}_{}",
        database_name(table).replace(|letter| !is_topic_letter(letter), "_"),
        &sha256(table)[..6]
    )
}

/// The key and the value, as JSON. The value of a deleted row is NULL.
pub fn select_list(table: &SourceTable) -> String {
    let field = |at: usize, is_key: bool| {
        let column = &table.columns[at];
        // As texts, since many readers of JSON round a number. In a key, 1.0 must be the same as 1.
        let value = match (column.type_name.as_str(), is_key) {
            ("numeric", true) => format!("trim_scale(s.c{at})::text"),
            ("numeric", false) => format!("s.c{at}::text"),
            ("numeric[]", _) => format!("s.c{at}::text[]"),
            _ => format!("s.c{at}"),
        };
        format!("{value} AS {}", ident(&column.name))
    };
    let json = |fields: Vec<String>| {
        format!("(SELECT row_to_json(r.*)::text FROM (SELECT {}) r)", fields.join(", "))
    };
    let version = format!("(extract(epoch FROM s.stamp) * 1000000)::bigint AS {VERSION}");
    let key = json(table.key.iter().map(|at| field(*at, true)).collect());
    let value = json((0..table.columns.len()).map(|at| field(at, false)).chain([version]).collect());
    format!("{key}, CASE WHEN NOT s.is_deleted THEN {value} END")
}

pub fn is_from_pritok(value: &[u8]) -> bool {
    memchr::memmem::rfind(value, format!("\"{VERSION}\":").as_bytes()).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_table_gets_a_topic_of_its_own_that_kafka_accepts() {
        assert_eq!(topic_name("erp", "Catalog_Nomenklatura"), "erp.Catalog_Nomenklatura");
        let [one, other] = ["Продажи 2026", "Продажи+2026"].map(|table| topic_name("erp", table));
        assert!(
            one.starts_with("erp.Prodazhi_2026_") && other.starts_with("erp.Prodazhi_2026_") && one != other,
            "{one}"
        );
    }
}
