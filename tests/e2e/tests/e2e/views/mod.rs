//! Views under 1C's own names, balances, sub-conto and history.

mod books;
mod changing;
mod ext_dimensions;
mod history;
mod marts;
mod naming;
mod sums;
mod verifying;

use onec_sim::presets::{self, COUNTERPARTIES, ORDER};
use onec_sim::{Config, Record, guid};
use pritok_e2e::{Site, TestDatabase};

async fn with_views(config: Config) -> Site {
    let mut site = Site::of(config).await;
    site.pritok = site.pritok.with("PRITOK_VIEWS", true).with("PRITOK_AUTO_FULL_LOAD", false);
    site
}

/// Order 10 of the customer Ромашка, for 1 and 2 of tea.
async fn shop() -> Site {
    let site = with_views(presets::trade()).await;
    site.put_product(1, "tea");
    site.onec.write(COUNTERPARTIES, Record::object(&guid(5)).set("Description", "Ромашка"));
    site.post_order(10, &[1, 2]);
    site.onec.edit(ORDER, &guid(10), |order| order.set("Контрагент_Key", guid(5)));
    site
}

async fn error_of(db: &TestDatabase, sql: &str) -> String {
    db.try_rows(sql).await.expect_err(sql).to_string()
}

/// A new role with no rights. Roles belong to the whole server, so it is named after the database.
async fn new_role(db: &TestDatabase, name: &str) -> String {
    let role = format!("{name}_{}", db.text("SELECT current_database()").await);
    db.execute(&format!("CREATE ROLE {role}")).await;
    role
}

fn as_role(role: &str, sql: &str) -> String {
    format!("SET LOCAL ROLE {role}; {sql}")
}
