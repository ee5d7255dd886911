//! Two identical processes on one database, with the default lease.

use std::time::{Duration, Instant};

use onec_sim::presets::{self, PRODUCTS};
use onec_sim::{Fault, Gate, RequestKind, guid};
use pritok_e2e::{Relay, Running, Site, until};

use super::{MART, site_with_mart, write_history};

const IN_COPY: &str = r#"SELECT count(*) FROM pg_stat_progress_copy
                        WHERE datname = current_database() AND relid = '"Catalog_Nomenklatura"'::regclass"#;
/// Many new rows go straight into their table, with the object locked.
const COPY_OF_PRODUCTS: &str = r#"COPY "public"."Catalog_Nomenklatura""#;

async fn wait_for_total(site: &Site, total: u64) {
    site.db.wait_for(&format!(r#"SELECT sum("Zakazano") FROM "{MART}""#), &total.to_string()).await;
}

async fn standby(site: &Site) -> Running {
    let standby = site.pritok.start(&[]);
    standby.wait_for_log("another process holds node").await;
    standby.wait_for_log("another process holds handler").await;
    standby
}

#[tokio::test]
async fn two_processes_share_the_work_and_do_none_of_it_twice() {
    let site = site_with_mart().await;
    write_history(&site, 2..200);
    let pair = [site.pritok.start(&[]), site.pritok.start(&[])];
    for order in 2..30 {
        site.post_order(order, &[1]);
        site.wait_until_drained().await;
    }
    site.db.wait_for("SELECT count(last_full_load_dt) FROM metadata_objects_1c", "3").await;
    wait_for_total(&site, 35).await;
    site.assert_mirrored().await;
    let mut logs = String::new();
    for daemon in pair {
        logs += &daemon.stop().await.log;
    }
    let acknowledged = site.numbers(RequestKind::Acknowledge);
    assert_eq!(acknowledged, (1..=acknowledged.len() as u64).collect::<Vec<_>>());
    let counts = ["stored package", "starting a load", "rebuilt", "WARN", "ERROR"]
        .map(|text| logs.matches(text).count());
    assert_eq!(counts, [acknowledged.len(), 3, 1, 0, 0], "{logs}");
}

#[tokio::test]
async fn the_node_a_load_and_a_handler_pass_on_within_ten_seconds_of_a_kill() {
    let site = site_with_mart().await;
    site.once().await;
    site.db
        .execute(&format!(
            "UPDATE metadata_objects_1c SET full_load_is_required = object_full_name = '{PRODUCTS}'"
        ))
        .await;
    write_history(&site, 2..20);
    let gate = Gate::new();
    site.onec.fail_once(RequestKind::Page, Fault::HoldBefore(gate.clone()));
    let first = site.pritok.start(&[]);
    gate.reached().await;
    site.db.wait_for("SELECT count(*) FROM pritok_leases", "3").await;
    let second = standby(&site).await;

    drop(first);
    let death = Instant::now();
    site.post_order(2, &[3]);
    for taken in ["stored package", "starting a load", "started from"] {
        second.wait_for_log(taken).await;
    }
    assert!(death.elapsed() < Duration::from_secs(10), "{:?}", death.elapsed());
    wait_for_total(&site, 10).await;
    site.wait_until_mirrored().await;
}

#[tokio::test]
async fn a_process_frozen_inside_copy_is_replaced_within_a_minute_and_does_no_harm_when_it_wakes() {
    let site = site_with_mart().await;
    site.once().await;
    site.db.execute("UPDATE metadata_objects_1c SET full_load_is_required = false").await;
    let relay = Relay::stalling_after(&site.db, COPY_OF_PRODUCTS).await;
    let frozen = site.pritok.with("CDC1C_DB_URL", &relay.url).start(&[]);
    site.db.wait_for("SELECT count(*) FROM pritok_leases", "2").await;
    let second = standby(&site).await;
    let product = |number| {
        (PRODUCTS, presets::product(&guid(number), &number.to_string(), &"Застывший".repeat(100), ""))
    };
    site.onec.write_all((2..1000).map(product));
    site.db.wait_for(IN_COPY, "1").await;
    frozen.signal("STOP");
    let freezing = Instant::now();

    site.put_product(2, "Новый");
    site.post_order(1, &[4]);
    wait_for_total(&site, 4).await;
    assert!(freezing.elapsed() < Duration::from_secs(60), "{:?}", freezing.elapsed());
    assert!(second.log().contains("let its lease run out"));
    site.wait_until_drained().await;
    frozen.signal("CONT");
    until("the woken process to stand by", || frozen.log().matches("standing by").count() == 2).await;
    site.assert_mirrored().await;
    assert_eq!(site.numbers(RequestKind::Acknowledge), [1, 2]);
}

#[tokio::test]
async fn a_frozen_load_that_nobody_stands_by_for_does_not_block_the_exchange_for_ever() {
    let site = Site::trade().await;
    let pritok = site.pritok.with("PRITOK_LEASE_TIME", 3);
    site.put_product(1, "old");
    site.once().await;
    for number in 2..100 {
        site.onec.write_unregistered(
            PRODUCTS,
            presets::product(&guid(number), "99999", &"Старый".repeat(3000), ""),
        );
    }
    let relay = Relay::stalling_after(&site.db, COPY_OF_PRODUCTS).await;
    let load = pritok.with("CDC1C_DB_URL", &relay.url).start(&["full-load", PRODUCTS]);
    site.db.wait_for(IN_COPY, "1").await;
    load.signal("STOP");

    site.put_product(1, "new");
    let _daemon = pritok.start(&["--only", "replication"]);
    site.wait_until_drained().await;
    load.signal("CONT");
    load.finish().await.exited(1);
    assert_eq!(site.product_names().await[0], "new");
}

#[tokio::test]
async fn a_scheduled_load_is_finished_by_the_process_that_outlives_its_loader() {
    let site = Site::trade().await;
    write_history(&site, 1..10);
    let in_half_a_day = (chrono::Utc::now() + chrono::TimeDelta::hours(12)).format("%M %H * * *");
    site.pritok.write_config(&format!("[[schedule]]\nobject = '{PRODUCTS}'\ncron = '{in_half_a_day}'"));
    let pritok = site.pritok.with("TZ", "UTC");
    let survivor = pritok.start(&[]);
    survivor.wait_for_log("next load at").await;
    let gate = Gate::new();
    site.onec.fail_once(RequestKind::Page, Fault::HoldBefore(gate.clone()));
    let loader = pritok.start(&["full-load", "--schedule", PRODUCTS]);
    gate.reached().await;
    drop(loader);
    survivor.wait_for_log("loaded 9 entries").await;
    site.assert_mirrored().await;
}
