//! A page is a snapshot of the past, and never undoes a newer change.

use onec_sim::presets::PRODUCTS;
use onec_sim::{Fault, Gate, Record, RequestKind, guid};
use pritok_e2e::{Running, Site};

use super::*;

/// A load whose page 1C has read, and which has not received it.
async fn stale_load(site: &Site) -> (Running, Gate) {
    let gate = hold_reply(site, RequestKind::Page, 0);
    let loading = site.pritok.start(&["full-load", PRODUCTS, "--mark-missing"]);
    gate.reached().await;
    (loading, gate)
}

async fn finish(site: &Site, (loading, gate): (Running, Gate)) {
    gate.release();
    loading.finish().await.exited(0);
    site.assert_mirrored().await;
}

/// Lets the load go on while a package has merged and not committed, and then lets that commit.
async fn release_during_a_package(site: &Site, gate: &Gate) {
    // The package's transaction ends by signalling.
    let obstacle = site.db.hold("LOCK handlers_1c IN EXCLUSIVE MODE").await;
    let exchange = site.pritok.start(&["--once", "--only", "replication"]);
    site.db.wait_for_blocked(1).await;
    gate.release();
    site.db.wait_for_blocked(2).await;
    drop(obstacle);
    exchange.finish().await.exited(0);
}

#[tokio::test]
async fn a_stale_page_does_not_overwrite_a_newer_change() {
    let site = with_products(0..3).await;
    let stale = stale_load(&site).await;
    site.put_product(1, "newer");
    site.once().await;
    finish(&site, stale).await;
    let numbers = r#"SELECT exchange_message_no FROM "Catalog_Nomenklatura" ORDER BY "Code""#;
    assert_eq!(site.db.rows(numbers).await, ["0", "1", "0"]);
}

#[tokio::test]
async fn a_stale_page_does_not_bring_a_deleted_row_back() {
    let site = with_products(0..3).await;
    let stale = stale_load(&site).await;
    site.onec.delete(PRODUCTS, &Record::object(&guid(1)));
    site.once().await;
    finish(&site, stale).await;
}

#[tokio::test]
async fn an_edit_and_its_reversal_outrank_a_page_read_between_them() {
    let site = Site::trade().await;
    site.put_product(1, "A");
    site.once().await;
    site.put_product(1, "B");
    let stale = stale_load(&site).await;
    site.put_product(1, "A");
    site.once().await.logged("0 rows inserted, 0 updated");
    finish(&site, stale).await;
    assert_eq!(site.product_names().await, ["A"]);
}

#[tokio::test]
async fn a_page_waits_for_an_uncommitted_package_that_inserts_the_same_key() {
    let site = with_products(0..3).await;
    let (loading, gate) = stale_load(&site).await;
    site.put_product(1, "newer");
    release_during_a_package(&site, &gate).await;
    finish(&site, (loading, gate)).await;
}

#[tokio::test]
async fn a_page_asked_for_after_a_package_repairs_the_packages_row() {
    let site = with_products(0..30).await;
    let gate = Gate::new();
    site.onec.fail_once(RequestKind::Page, Fault::HoldAfter(gate.clone()));
    let loading = site.pritok.start(&["full-load", PRODUCTS, "--batch-size", "5"]);
    gate.reached().await;
    site.put_product(29, "z registered");
    site.once().await;
    old_product(&site, 29, "z unregistered");
    finish(&site, (loading, gate)).await;
}

#[tokio::test]
async fn a_later_page_overwrites_what_an_earlier_page_of_the_same_load_wrote() {
    let site = with_products(0..30).await;
    let gate = hold_reply(&site, RequestKind::Page, 2);
    let loading = site.pritok.start(&["full-load", PRODUCTS, "--batch-size", "10"]);
    gate.reached().await;
    old_product(&site, 0, "z renamed to the last page");
    finish(&site, (loading, gate)).await;
}

#[tokio::test]
async fn a_row_that_comes_back_while_it_is_checked_is_not_marked() {
    let site = with_products(0..5).await;
    load(&site, PRODUCTS, &[]).await;
    drop_product(&site, 1);
    let gate = hold_reply(&site, RequestKind::KeyLookup, 0);
    let loading = site.pritok.start(&["full-load", PRODUCTS, "--mark-missing"]);
    gate.reached().await;
    site.put_product(1, "product 00001");
    site.once().await;
    finish(&site, (loading, gate)).await;
}

#[tokio::test]
async fn an_object_has_one_loader_at_a_time() {
    let site = with_products(0..3).await;
    let stale = stale_load(&site).await;
    site.pritok.run(&["full-load", PRODUCTS]).await.exited(1).logged("Let the other process finish");
    finish(&site, stale).await;
}

#[tokio::test]
async fn a_load_that_ends_during_a_package_leaves_none_of_its_notes_behind() {
    let site = Site::trade().await;
    site.put_product(1, "met");
    site.once().await;
    drop_product(&site, 1);
    let gate = hold_reply(&site, RequestKind::Page, 0);
    let loading = site.pritok.start(&["full-load", PRODUCTS]);
    gate.reached().await;
    site.put_product(1, "back");
    release_during_a_package(&site, &gate).await;
    loading.finish().await.exited(0);
    assert_eq!(site.db.text("SELECT count(*) FROM pritok_load_keys").await, "0");
}

#[tokio::test]
async fn a_large_stale_page_leaves_alone_just_the_keys_that_a_package_brought() {
    let site = with_products(0..1500).await;
    load(&site, PRODUCTS, &[]).await;
    (0..1500)
        .step_by(3)
        .for_each(|number| old_product(&site, number, &format!("product {number:05}, stale")));
    let gate = hold_reply(&site, RequestKind::Page, 3);
    let loading = site.pritok.start(&["full-load", PRODUCTS]);
    gate.reached().await;
    (0..1500).step_by(2).for_each(|number| site.put_product(number, &format!("product {number:05}, newer")));
    site.once().await;
    finish(&site, (loading, gate)).await;
}
