//! What a full load costs: memory in Pritok, and scanned rows in 1C.

use onec_sim::RequestKind;
use onec_sim::presets::{self, ORDER, ORDERED};
use pritok_e2e::Site;

async fn with_history(orders: u64, lines: u64, objects: &[&str]) -> Site {
    let site = Site::trade().await;
    for (order, movements) in presets::order_history(orders, lines) {
        for (object, record) in [(ORDER, order), (ORDERED, movements)] {
            if objects.contains(&object) {
                site.onec.write_unregistered(object, record);
            }
        }
    }
    site
}

/// A document and its nine lines are ten rows.
pub async fn memory() {
    for orders in [10_000, 100_000] {
        let site = with_history(orders, 9, &[ORDER]).await;
        for command in [&["full-load", ORDER, "--mark-missing"][..], &["verify", ORDER]] {
            let usage = site.pritok.start(command).measure().await;
            println!(
                "{} of {} rows: {:.1?}, peak {} MiB",
                command[0],
                orders * 10,
                usage.took,
                usage.peak_mib
            );
        }
    }
}

pub async fn scanning() {
    for orders in [10_000, 100_000] {
        let site = with_history(orders, 2, &[ORDER, ORDERED]).await;
        for object in [ORDER, ORDERED] {
            site.onec.reset_meters();
            site.onec.clear_requests();
            site.pritok.start(&["full-load", object, "--batch-size", "1000"]).measure().await;
            let pages = site.onec.requests_of(RequestKind::Page).len();
            println!("{object}, {orders} entries: {pages} pages, {} rows scanned", site.onec.rows_scanned());
        }
    }
}
