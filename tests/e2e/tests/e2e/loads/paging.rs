//! Reading all of an object, however 1C pages it, and sparing the server.

use std::time::Duration;

use onec_sim::presets::{self, COUNTERPARTIES, ORDER, ORDERED, PRODUCTS};
use onec_sim::{Fault, Gate, Record, RequestKind, guid};
use pritok_e2e::{DATE, Site, until};

use super::*;

fn tops(site: &Site) -> Vec<u64> {
    let top = |target: &String| target.split_once("$top=")?.1.split('&').next()?.parse().ok();
    targets(site, RequestKind::Page).iter().map(|target| top(target).expect(target)).collect()
}

#[tokio::test]
async fn every_class_loads_and_a_second_load_modifies_nothing() {
    let site = Site::of(presets::every_class()).await;
    let samples = presets::every_class_samples();
    samples.iter().for_each(|(object, record)| site.onec.write_unregistered(object, record.clone()));
    for (object, _) in &samples {
        let report = load(&site, object, &[]).await;
        assert!(report["entries"] == 1 && report["rows_modified"].as_u64() > Some(0), "{report}");
    }
    site.assert_mirrored().await;

    let versions = site.row_versions().await;
    for (object, _) in &samples {
        assert_eq!(load(&site, object, &["--mark-missing"]).await["rows_modified"], 0, "{object}");
    }
    assert_eq!(site.row_versions().await, versions);
}

#[tokio::test]
async fn a_load_modifies_nothing_that_came_by_the_change_path() {
    let site = Site::of(presets::every_class()).await;
    let samples = presets::every_class_samples();
    site.onec.write_all(samples.clone());
    site.onec.write("AccumulationRegister_Stock", Record::record_set("Document_Refund", &guid(3), []));
    site.once().await;

    let versions = site.row_versions().await;
    for (object, _) in &samples {
        assert_eq!(load(&site, object, &["--mark-missing"]).await["rows_modified"], 0, "{object}");
    }
    assert_eq!(site.row_versions().await, versions);
}

#[tokio::test]
async fn rows_that_tie_in_name_or_date_are_all_reached_without_comparing_references() {
    let site = Site::trade().await;
    for number in 0..60 {
        old_product(&site, number, "one name");
        old_order(&site, number, DATE);
    }
    for object in [PRODUCTS, ORDER, ORDERED] {
        load(&site, object, &["--batch-size", "7"]).await;
    }
    site.assert_mirrored().await;
    assert!(targets(&site, RequestKind::Page).iter().all(|target| !target.contains("Ref_Key g")));
}

#[tokio::test]
async fn an_independent_register_is_paged_by_its_whole_key() {
    let site = Site::of(presets::every_class()).await;
    for number in 0..60 {
        let tag = Record::new().reference("Subject", "Catalog_Items", &guid(number % 3)).set("Tag", number);
        site.onec.write_unregistered("InformationRegister_Tags", tag);
        let price = Record::new().set("Period", DATE).set("Item_Key", guid(number)).set("Price", number);
        site.onec.write_unregistered("InformationRegister_Prices", price);
    }
    for object in ["InformationRegister_Tags", "InformationRegister_Prices"] {
        assert_eq!(load(&site, object, &["--batch-size", "7"]).await["rows_modified"], 60);
    }
    site.assert_mirrored().await;
}

#[tokio::test]
async fn deletions_between_pages_make_no_unchanged_row_slip_past() {
    let site = with_products(0..120).await;
    let mut pages = 0;
    site.onec.before_page(move |onec, _| {
        pages += 1;
        if pages == 4 {
            (0..20).for_each(|number| onec.delete(PRODUCTS, &Record::object(&guid(number))));
        }
    });
    load(&site, PRODUCTS, &["--batch-size", "10"]).await;
    site.once().await;
    site.assert_mirrored().await;
}

#[tokio::test]
async fn a_record_set_that_spans_windows_is_stored_whole() {
    let site = with_history(100).await;
    let rows = ["2020-01-01T00:05:00", "2020-01-01T15:00:00", "2025-06-01T00:00:00"]
        .map(|period| Record::new().set("Period", period).set("RecordType", "Receipt").set("Заказано", 1));
    site.onec.write_unregistered(ORDERED, Record::record_set(ORDER, &guid(500), rows));

    load(&site, ORDER, &[]).await;
    assert_eq!(load(&site, ORDERED, &["--batch-size", "10"]).await["rows_modified"], 203);
    site.assert_mirrored().await;
}

#[tokio::test]
async fn junk_years_are_reached_in_few_requests() {
    let site = with_history(50).await;
    for (number, date) in (100..).zip(["0001-01-01T00:00:00", "0209-03-01T10:00:00", "3999-12-31T23:59:59"]) {
        old_order(&site, number, date);
    }
    for object in [ORDER, ORDERED] {
        load(&site, object, &["--batch-size", "10"]).await;
    }
    site.assert_mirrored().await;
    assert!(tops(&site).len() < 100, "{:#?}", targets(&site, RequestKind::Page));
}

#[tokio::test]
async fn the_rows_that_1c_scans_grow_in_line_with_the_object() {
    let mut scanned = Vec::new();
    for orders in [300, 3000] {
        let site = with_history(orders).await;
        for object in [ORDER, ORDERED] {
            site.onec.reset_meters();
            assert_eq!(load(&site, object, &["--batch-size", "50"]).await["entries"], orders);
            scanned.push(site.onec.rows_scanned());
        }
    }
    assert!(scanned[2] < 12 * scanned[0] && scanned[3] < 12 * scanned[1], "{scanned:?}");
}

#[tokio::test]
async fn pages_start_small_and_grow_no_further_than_the_batch_size() {
    let site = with_products(0..400).await;
    site.onec.tune(|behaviour| behaviour.count = false);
    load(&site, PRODUCTS, &["--batch-size", "100"]).await;
    assert_eq!(tops(&site)[..4], [20, 80, 100, 100]);
    site.assert_mirrored().await;
}

#[tokio::test]
async fn pages_shrink_and_stay_small_when_1c_runs_out_of_memory() {
    let site = with_products(0..100).await;
    site.onec.tune(|behaviour| behaviour.max_page_entries = Some(12));
    site.pritok.ok(&["full-load", PRODUCTS]).await.logged("asking for less");
    assert_eq!(tops(&site).iter().filter(|top| **top > 12).count(), 1);
    site.assert_mirrored().await;
}

#[tokio::test]
async fn windows_of_record_sets_narrow_when_1c_runs_out_of_memory() {
    let site = with_history(200).await;
    site.onec.tune(|behaviour| behaviour.max_loaded_rows = Some(30));
    load(&site, ORDER, &[]).await;
    site.pritok.ok(&["full-load", ORDERED]).await.logged("asking for less");
    site.assert_mirrored().await;
}

#[tokio::test]
async fn a_page_that_times_out_is_asked_for_smaller() {
    let site = with_products(0..30).await;
    site.onec.fail_once(RequestKind::Page, Fault::HoldBefore(Gate::new()));
    site.pritok.with("PRITOK_ANSWER_TIMEOUT", 3).ok(&["full-load", PRODUCTS]).await;
    assert_eq!(tops(&site)[..2], [20, 10]);
    site.assert_mirrored().await;
}

#[tokio::test]
async fn a_page_that_no_size_makes_readable_fails_aloud() {
    let site = with_products(0..30).await;
    site.onec.tune(|behaviour| behaviour.max_page_bytes = Some(10));
    site.pritok.run(&["full-load", PRODUCTS]).await.exited(1).logged("Free memory");
    assert_eq!(tops(&site), [20, 10, 5, 2, 1]);
    assert_eq!(site.db.text(&state_of(PRODUCTS, "last_full_load_dt")).await, "NULL");
}

#[tokio::test]
async fn the_next_page_is_fetched_while_this_one_is_merged() {
    let site = with_products(0..30).await;
    load(&site, PRODUCTS, &[]).await;
    site.onec.clear_requests();
    let obstacle = site.db.hold(r#"LOCK "Catalog_Nomenklatura" IN SHARE MODE"#).await;
    let loading = site.pritok.start(&["full-load", PRODUCTS, "--batch-size", "5"]);
    site.db.wait_for_blocked(1).await;
    until("the second page", || tops(&site).len() == 2).await;
    drop(obstacle);
    loading.finish().await.exited(0);
}

#[tokio::test]
async fn one_setting_caps_the_requests_that_1c_has_at_once() {
    let site = with_history(40).await;
    site.put_product(1, "one");
    site.post_order(100, &[1]);
    site.onec.write(COUNTERPARTIES, Record::object(&guid(2)));
    site.onec.tune(|behaviour| behaviour.latency = Duration::from_millis(20));
    let daemon = site.pritok.with("CDC1C_FULL_LOAD_WORKERS", 4).with("PRITOK_MAX_REQUESTS", 2).start(&[]);
    site.db.wait_for("SELECT count(last_full_load_dt) FROM metadata_objects_1c", "4").await;
    daemon.stop().await;
    assert_eq!(site.onec.peak_requests(), 2);
}

#[tokio::test]
async fn a_bad_value_on_a_page_costs_only_its_entry() {
    let site = with_history(30).await;
    let order = site.onec.read(ORDER, &Record::object(&guid(7))).unwrap();
    site.onec.write_unregistered(ORDER, order.set("СуммаДокумента", "много"));
    assert_eq!(load(&site, ORDER, &[]).await["quarantined"], 1);
    assert_eq!(site.db.text(r#"SELECT count(*) FROM "Document_ZakazKlienta""#).await, "29");
    assert_eq!(site.db.text("SELECT message_no FROM pritok_quarantine WHERE resolved_at IS NULL").await, "0");
}
