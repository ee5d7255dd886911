//! Handlers and plugins, through the real program and compiled plugins.

mod books;
mod first_mart;

use std::path::Path;

use pritok_e2e::{Pritok, Running, TestDatabase, built_plugin};

/// A warehouse whose tables the test writes itself, and a program that runs only handlers.
pub struct Site {
    pub db: TestDatabase,
    pub pritok: Pritok,
}

impl Site {
    pub async fn new() -> Self {
        let db = TestDatabase::create().await;
        // Shared, so that each plugin is compiled once for all the tests.
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compiled-plugins");
        let site = Self { pritok: Pritok::new(&db).with("PRITOK_CACHE_DIR", cache.display()), db };
        site.once().await;
        site
    }

    pub fn add(&self, plugin: &str) {
        self.pritok.drop_plugin(&built_plugin(plugin));
    }

    pub fn start(&self) -> Running {
        self.pritok.start(&["--only", "handlers"])
    }

    pub async fn once(&self) {
        self.pritok.ok(&["--once", "--only", "handlers"]).await;
    }

    /// Commits `sql` with a signal, as replication does. Its rows are stamped by [`books::STAMP`].
    pub async fn write(&self, table: &str, sql: &str) {
        let signal = format!("SELECT pritok_signal(ARRAY['{table}'], false, false)");
        // Holding the clock stands in for the write registry: no boundary is issued meanwhile.
        self.db.execute(&format!("SELECT pritok_tick(); {sql}; {signal}")).await;
    }

    /// Waits until columns of the handler's row read as expected.
    pub async fn wait_for_state(&self, name: &str, columns: &str, expected: &str) {
        self.db.wait_for(&format!("SELECT {columns} FROM handlers_1c WHERE name = '{name}'"), expected).await;
    }
}
