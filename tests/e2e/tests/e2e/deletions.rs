//! The causes of `is_deleted_or_empty`, and coming back from them.

use onec_sim::presets::{self, ORDER, ORDERED, PRODUCTS};
use onec_sim::{Fault, Record, RequestKind, guid};
use pritok_e2e::{DATE, Site};

const MOVEMENTS: &str = r#"SELECT "LineNumber", "Zakazano", "Summa", "KodStroki", is_deleted_or_empty
                           FROM "AccumulationRegister_ZakazyKlientov" ORDER BY 1"#;
const GOODS: &str = r#"SELECT "LineNumber", "Kolichestvo", is_deleted_or_empty FROM "Document_ZakazKlienta_Tovary" ORDER BY 1"#;
const ORDERS: &str = r#"SELECT "DeletionMark", is_deleted_or_empty FROM "Document_ZakazKlienta""#;

async fn posted(quantities: &[u64]) -> Site {
    let site = Site::trade().await;
    site.post_order(7, quantities);
    site.once().await;
    site
}

#[tokio::test]
async fn a_deletion_mark_flags_the_object_and_its_parts_until_it_is_lifted() {
    let site = posted(&[4]).await;
    for (mark, orders, goods) in [(true, "t|t", "1|4|t"), (false, "f|f", "1|4|f")] {
        site.onec.edit(ORDER, &guid(7), |order| order.set("DeletionMark", mark));
        site.once().await;
        assert_eq!([site.db.text(ORDERS).await, site.db.text(GOODS).await], [orders, goods]);
    }
}

#[tokio::test]
async fn an_inactive_row_is_flagged_and_loses_its_resources_once_it_leaves_the_set() {
    let site = posted(&[4, 6]).await;
    let row =
        |active| Record::new().set("Active", active).set("Заказано", 4).set("Сумма", 6).set("КодСтроки", 1);
    site.onec.write(ORDERED, Record::record_set(ORDER, &guid(7), [row(true), row(false)]));
    site.once().await;
    assert_eq!(site.db.rows(MOVEMENTS).await, ["1|4|6|1|f", "2|4|6|1|t"]);
    site.onec.write(ORDERED, Record::record_set(ORDER, &guid(7), [row(true)]));
    site.once().await;
    assert_eq!(site.db.rows(MOVEMENTS).await, ["1|4|6|1|f", "2|NULL|NULL|1|t"]);
}

#[tokio::test]
async fn a_row_that_leaves_its_set_is_flagged_once_and_revives_when_it_returns() {
    let site = posted(&[4, 6]).await;
    site.post_order(7, &[4]);
    site.once().await;
    assert_eq!(site.db.rows(MOVEMENTS).await, ["1|4|6|1|f", "2|NULL|NULL|2|t"]);
    assert_eq!(site.db.rows(GOODS).await, ["1|4|f", "2|6|t"]);
    let moved =
        r#"SELECT "LineNumber" FROM "AccumulationRegister_ZakazyKlientov" WHERE merged_on > inserted_on"#;
    assert_eq!(site.db.text(moved).await, "2");

    let flagged = site.row_versions().await;
    site.post_order(7, &[4]);
    site.once().await;
    assert_eq!(site.row_versions().await, flagged);

    site.post_order(7, &[4, 6]);
    site.once().await;
    assert_eq!(site.db.rows(MOVEMENTS).await, ["1|4|6|1|f", "2|6|9|2|f"]);
}

#[tokio::test]
async fn a_group_that_arrives_empty_leaves_a_placeholder_which_the_first_real_row_replaces() {
    let site = posted(&[]).await;
    assert_eq!(
        [site.db.text(MOVEMENTS).await, site.db.text(GOODS).await],
        ["1|NULL|NULL|NULL|t", "1|NULL|t"]
    );
    site.post_order(7, &[4]);
    site.once().await;
    assert_eq!([site.db.text(MOVEMENTS).await, site.db.text(GOODS).await], ["1|4|6|1|f", "1|4|f"]);
}

#[tokio::test]
async fn an_emptied_part_or_set_is_noticed_in_every_spelling() {
    let site = Site::trade().await;
    let nil = " xmlns:xsi='http://www.w3.org/2001/XMLSchema-instance' xsi:nil='true'";
    for attributes in [None, Some(""), Some(" m:null='true'"), Some(nil)] {
        site.post_order(7, &[4, 6]);
        site.once().await;
        site.post_order(7, &[]);
        site.onec.fail_once(
            RequestKind::Select,
            Fault::rewrite(move |body| {
                let Some(attributes) = attributes else { return body };
                let pieces = body.split(" m:type=\"Collection(").enumerate();
                pieces
                    .map(|(at, piece)| {
                        if at == 0 {
                            piece.to_owned()
                        } else {
                            format!("{attributes}{}", piece.split_once('"').unwrap().1)
                        }
                    })
                    .collect()
            }),
        );
        site.once().await;
        assert_eq!(site.db.rows(MOVEMENTS).await, ["1|NULL|NULL|1|t", "2|NULL|NULL|2|t"], "{attributes:?}");
        assert_eq!(site.db.rows(GOODS).await, ["1|4|t", "2|6|t"], "{attributes:?}");
    }
}

#[tokio::test]
async fn unposting_clears_the_resources_of_each_kind_of_register_and_nothing_else() {
    let site = Site::of(presets::every_class()).await;
    site.onec.write_all(presets::every_class_samples());
    site.once().await;
    for (object, _) in
        presets::every_class_samples().iter().filter(|(_, record)| !record.rows("RecordSet").is_empty())
    {
        site.onec.write(object, Record::record_set("Document_Sale", &guid(2), []));
    }
    site.once().await;
    site.assert_mirrored().await;
    for (query, expected) in [
        (r#""Quantity", "Rate" FROM "AccumulationRegister_Stock""#, "NULL|1.5"),
        (r#""Sum", "Recorder_Key" IS NULL FROM "AccumulationRegister_Revenue""#, "NULL|f"),
        (r#""Sum", "QuantityCr", "Content" FROM "AccountingRegister_Ledger""#, "NULL|NULL|Продажа"),
        (r#""Price", is_deleted_or_empty FROM "InformationRegister_SalePrices""#, "125.25|t"),
    ] {
        assert_eq!(site.db.text(&format!("SELECT {query}")).await, expected, "{query}");
    }
}

#[tokio::test]
async fn a_row_keyed_without_its_recorder_can_pass_to_another() {
    const STATUSES: &str = "InformationRegister_Statuses";
    let site = Site::of(presets::every_class()).await;
    let set = |recorder, statuses: &[&str]| {
        let rows = statuses.iter().map(|status| Record::new().set("Period", DATE).set("Status", status));
        (STATUSES, Record::record_set("Document_Sale", &guid(recorder), rows))
    };
    site.onec.write_all([set(1, &["first"])]);
    site.once().await;
    site.onec.write_all([set(2, &["second"]), set(1, &[])]);
    site.once().await;
    site.assert_mirrored().await;

    // A package is no snapshot, so two of its entries can both hold the row.
    site.onec.write_all([set(3, &["twice"]), set(4, &["twice"])]);
    site.once().await;
    let rows = r#"SELECT "Status", is_deleted_or_empty FROM "InformationRegister_Statuses""#;
    assert_eq!(site.db.text(rows).await, "twice|f");
}

#[tokio::test]
async fn a_package_of_deleted_entries_alone_flags_objects_with_their_parts_and_is_acknowledged() {
    let site = posted(&[4, 6]).await;
    site.onec.delete(ORDER, &Record::object(&guid(7)));
    site.put_product(1, "never stored");
    site.onec.delete(PRODUCTS, &Record::object(&guid(1)));
    site.once().await;
    assert_eq!(site.db.text(ORDERS).await, "f|t");
    assert_eq!(site.db.rows(GOODS).await, ["1|4|t", "2|6|t"]);
    assert_eq!((site.product_names().await.len(), site.onec.node().pending()), (0, 0));

    site.post_order(7, &[4]);
    site.once().await;
    site.assert_mirrored().await;
}

#[tokio::test]
async fn a_deleted_entry_of_any_class_finds_its_rows() {
    let site = Site::of(presets::every_class()).await;
    site.onec.write_all(presets::every_class_samples());
    site.once().await;
    for (object, record) in presets::every_class_samples() {
        site.onec.delete(object, &record);
    }
    site.once().await;
    site.assert_mirrored().await;
    assert_eq!(site.db.text("SELECT count(*) FROM pritok_quarantine").await, "0");
}
