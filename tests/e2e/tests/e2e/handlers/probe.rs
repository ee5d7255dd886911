//! The scriptable plugin of `tests/plugins/probe`, and a small source table for it.

use super::Depot;
use super::books::STAMP;

/// A `[[handler]]` of the probe, with further keys of its own and settings. It reads `source` unless told otherwise.
pub fn probe(name: &str, keys: &str, settings: &str) -> String {
    let on = if settings.contains("on = ") { "" } else { "on = ['source']" };
    format!("[[handler]]\nplugin = 'probe'\nname = '{name}'\n{keys}\n[handler.settings]\n{on}\n{settings}\n")
}

pub const RECORDS: &str = "setup = ['record']\nhandle = ['record']";

/// An action that waits as long as the test holds [`SHUT_GATE`].
pub const GATE: &str = "{ sql = 'SELECT pg_advisory_xact_lock_shared(1)' }";
pub const SHUT_GATE: &str = "SELECT pg_advisory_xact_lock(1)";

pub const CALLS: &str = "
    CREATE TABLE calls (n serial, name text, entry text, sources text[], objects text[], schemas text[],
                        full_rebuild boolean, rebuild_from text, last_run_at timestamptz, since timestamptz,
                        boundary timestamptz, at timestamptz DEFAULT clock_timestamp())";

impl Depot {
    pub async fn probing(config: &str) -> Self {
        let depot = Self::new().await;
        let source =
            "CREATE TABLE source (id int PRIMARY KEY, value text, is_deleted_or_empty boolean DEFAULT false,
                                           merged_on timestamptz)";
        depot.db.execute(&format!("{CALLS}; {source}")).await;
        depot.add("probe");
        depot.pritok.write_config(config);
        depot
    }

    pub async fn put(&self, id: u32, value: &str) {
        let upsert = format!(
            "INSERT INTO source VALUES ({id}, '{value}', false, {STAMP})
             ON CONFLICT (id) DO UPDATE SET value = excluded.value, merged_on = excluded.merged_on"
        );
        self.write("source", &upsert).await;
    }

    /// Waits until the handler's committed calls are these, separated by spaces.
    pub async fn wait_for_calls(&self, name: &str, entries: &str) {
        let calls = format!("SELECT string_agg(entry, ' ' ORDER BY n) FROM calls WHERE name = '{name}'");
        self.db.wait_for(&calls, entries).await;
    }

    pub async fn wait_for_error(&self, name: &str, part: &str) {
        super::wait_for_error(&self.db, name, part).await;
    }
}
