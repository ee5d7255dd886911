use onec_sim::presets::*;
use onec_sim::{Counters, Kind, Record, Simulator, guid};

use crate::client::*;

#[tokio::test]
async fn many_edits_make_one_entry_and_a_repeated_number_brings_newer_changes() {
    let sim = with_one_product().await;
    write_product(&sim, 1, "Утюг");
    assert_eq!(values(&select(&sim, 1).await, "Description"), ["Утюг"]);
    write_product(&sim, 2, "Стул");
    assert_eq!(entries(&select(&sim, 1).await), 2);
    acknowledge(&sim, 1).await;
    assert_eq!(sim.node().counters(), Counters { sent: 1, received: 1 });
    assert_eq!(entries(&select(&sim, 2).await), 0);
}

#[tokio::test]
async fn a_write_after_the_package_survives_its_acknowledgement() {
    let sim = with_one_product().await;
    let other = sim.add_node(PLAN, "OTHER");
    let first = select(&sim, 1).await;
    sim.edit(PRODUCTS, &guid(1), |unchanged| unchanged);
    acknowledge(&sim, 1).await;
    assert_eq!((sim.node().pending(), other.pending()), (1, 1));
    assert_ne!(values(&select(&sim, 2).await, "DataVersion"), values(&first, "DataVersion"));
}

#[tokio::test]
async fn an_unpublished_object_waits_until_it_is_published() {
    let sim = with_one_product().await;
    sim.alter(PRODUCTS, |object| object.published(false));
    assert!(!get(&sim, "$metadata").await.1.contains(PRODUCTS));
    assert_eq!(entries(&select(&sim, 1).await), 0);
    acknowledge(&sim, 1).await;
    sim.alter(PRODUCTS, |object| object.published(true).field("Цвет", Kind::String));
    assert!(select(&sim, 2).await.contains("<d:Цвет/>"));
}

#[tokio::test]
async fn an_illegal_character_fails_the_package_and_stamps_nothing() {
    let sim = with_one_product().await;
    write_product(&sim, 2, "\u{2}");
    assert_eq!(send(call(&sim, "SelectChanges", 1)).await.0, 400);
    acknowledge(&sim, 1).await;
    assert_eq!(sim.node().pending(), 2);
}

#[tokio::test]
async fn deletions_arrive_as_tombstones_or_never_and_unposting_as_an_empty_set() {
    let sim = with_one_product().await;
    sim.delete(PRODUCTS, &Record::object(&guid(1)));
    sim.write(ORDERED, order_movements(&guid(2), "2026-01-01T00:00:00", &[]));
    let package = select(&sim, 1).await;
    assert!(package.contains(&format!(
        "<at:deleted-entry ref=\"{}/{PRODUCTS}(guid'{}')\"",
        sim.url(),
        guid(1)
    )));
    assert!(package.contains("_RowType)\"/>\n\t<d:Recorder_Type>"));
    sim.tune(|behaviour| behaviour.deletions_arrive = false);
    assert!(!select(&sim, 1).await.contains("deleted-entry"));
}

#[tokio::test]
async fn every_class_is_declared_and_sent() {
    let sim = with_every_class().await;
    let (metadata, package) = (get(&sim, "$metadata").await.1, select(&sim, 1).await);
    let snapshot = sim.snapshot();
    for (object, _) in every_class_samples() {
        assert!(metadata.contains(&format!("<EntitySet Name=\"{object}\"")), "{object}");
        assert!(package.contains(&format!("term=\"StandardODATA.{object}\"")), "{object}");
        assert_eq!(snapshot[object].rows.len(), 1, "{object}");
    }
    assert!(metadata.contains("\"QuantityTurnoverDr\"") && !metadata.contains("Revenue_Balance"));
    assert!(package.contains("<d:QuantityDr m:null=\"true\"/>") && !package.contains("DocumentJournal"));
    assert_eq!(snapshot["AccumulationRegister_Revenue"].key, ["Recorder_Key", "LineNumber"]);
    assert_eq!(snapshot["InformationRegister_Statuses"].key, ["Period", "Item_Key"]);
    assert_eq!(snapshot["InformationRegister_Settings"].key, ["SurrogateKey"]);
}

#[tokio::test]
async fn a_new_dimension_keeps_rows_and_their_registrations() {
    let sim = with_every_class().await;
    sim.alter("InformationRegister_Prices", |register| register.dimension("Shop", Kind::String));
    let package = select(&sim, 1).await;
    assert!(package.contains("Shop='')</id>") && !package.contains("deleted-entry"));
}

#[tokio::test]
async fn the_node_list_has_the_own_node_and_counters_as_strings() {
    let sim = with_one_product().await;
    sim.node().set_counters(7, 6);
    let target = format!("ExchangePlan_{PLAN}?$format=json");
    let list: serde_json::Value = serde_json::from_str(&get(&sim, &target).await.1).unwrap();
    assert_eq!(list["value"][0]["Ref_Key"], sim.own_node(PLAN).guid());
    assert_eq!(list["value"][1]["ReceivedNo"], "6");
    assert!(list["value"][0].get("ThisNode").is_none());
    sim.tune(|behaviour| (behaviour.this_node, behaviour.json_bom) = (true, true));
    assert!(get(&sim, &target).await.1.starts_with('\u{feff}'));
    assert_eq!(values(&get(&sim, &format!("ExchangePlan_{PLAN}")).await.1, "ThisNode"), ["true", "false"]);
}

#[tokio::test]
async fn one_seed_gives_the_company_one_history() {
    let mut snapshots = Vec::new();
    for _ in 0..2 {
        let sim = Simulator::start(trade()).await;
        let mut company = Company::open(&sim, 5);
        (0..50).for_each(|_| company.step());
        snapshots.push(sim.snapshot());
    }
    assert!(!snapshots[0][ORDERED].rows.is_empty());
    assert_eq!(snapshots[0], snapshots[1]);
}
