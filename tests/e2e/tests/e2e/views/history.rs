//! The earlier versions of rows.

use onec_sim::presets::{ORDER, PRODUCTS};
use onec_sim::{Kind, Record, guid};
use pritok_e2e::{Clinic, Site, TestDatabase};

use super::{error_of, shop};

/// The views are off, since history does not need them.
async fn with_history() -> Site {
    let mut site = shop().await;
    site.pritok = site.pritok.without(&["PRITOK_VIEWS"]).with("PRITOK_HISTORY", "Документ.Заказ*");
    site
}

async fn now(db: &TestDatabase) -> String {
    db.text("SELECT clock_timestamp()").await
}

#[tokio::test]
async fn a_document_and_its_part_are_shown_as_they_were_at_any_moment() {
    let site = with_history().await;
    let mut expected = vec![(now(&site.db).await, "")];
    let edit = |change: fn(Record) -> Record| site.onec.edit(ORDER, &guid(10), change);
    let mut step = async |shown| {
        site.once().await;
        expected.push((now(&site.db).await, shown));
    };
    step("Ромашка|f|1 2").await;
    edit(|order| order.clone().part("Товары", [order.rows("Товары")[0].clone().set("Количество", 7)]));
    step("Ромашка|f|7").await;
    edit(|order| order);
    site.put_product(1, "green tea");
    step("Ромашка|f|7").await;
    edit(|order| order.set("DeletionMark", true));
    step("Ромашка|t|7").await;
    site.onec.delete(ORDER, &Record::object(&guid(10)));
    step("").await;
    site.post_order(10, &[3]);
    step("NULL|f|3").await;
    for (at, shown) in expected {
        let lines = format!(
            "SELECT string_agg(Количество::text, ' ' ORDER BY НомерСтроки) FROM История.ЗаказКлиента_Товары('{at}')"
        );
        let query =
            format!("SELECT Контрагент, ПометкаУдаления, ({lines}) FROM История.ЗаказКлиента('{at}')");
        assert_eq!(site.db.text(&query).await, shown, "{at}");
        assert!(!shown.is_empty() || site.db.text(&lines).await == "NULL");
    }
    let versions = "SELECT count(*), count(valid_to), count(*) FILTER (WHERE valid_to <= valid_from) FROM История.ЗаказКлиента";
    assert_eq!(site.db.text(versions).await, "3|2|0");
    let triggers = "SELECT DISTINCT tgrelid::regclass::text FROM pg_trigger WHERE tgfoid = 'pritok_keep_version'::regproc ORDER BY 1";
    assert_eq!(
        site.db.rows(triggers).await,
        [r#""Document_ZakazKlienta""#, r#""Document_ZakazKlienta_Tovary""#]
    );
}

#[tokio::test]
async fn a_version_is_written_in_the_transaction_of_its_change() {
    let site = with_history().await;
    site.once().await;
    site.db.execute("ALTER TABLE pritok_versions ADD CONSTRAINT refuse CHECK (false)").await;
    site.post_order(10, &[5]);
    site.once_failing().await;
    let quantities = "SELECT Количество, valid_to IS NULL FROM История.ЗаказКлиента_Товары WHERE НомерСтроки = 1 ORDER BY valid_from";
    assert_eq!(site.db.text(quantities).await, "1|t");
    site.db.execute("ALTER TABLE pritok_versions DROP CONSTRAINT refuse").await;
    site.once().await;
    assert_eq!(site.db.text(quantities).await, "1|f\n5|t");
}

#[tokio::test]
async fn versions_survive_changes_of_shape_and_never_get_an_excluded_field() {
    let site = with_history().await;
    let edit = |comment: &str, status: &str| {
        site.onec.edit(ORDER, &guid(10), |order| order.set("Комментарий", comment).set("Статус", status))
    };
    for (comment, status) in [("текст", "А"), ("12", "Б"), ("13", "В")] {
        edit(comment, status);
        site.once().await;
    }
    site.onec.alter(ORDER, |order| {
        order.retype("Комментарий", Kind::Int64).without("Статус").field("Срочно", Kind::Boolean)
    });
    edit("14", "");
    site.once().await;
    let versions = "SELECT Комментарий + 0, Статус, Срочно FROM История.ЗаказКлиента ORDER BY valid_from";
    assert_eq!(site.db.text(versions).await, "NULL|А|NULL\n12|Б|NULL\n13|В|NULL\n14|В|f");
    assert_eq!(
        site.db.text("SELECT count(*) FROM pritok_versions WHERE data::text LIKE '%текст%'").await,
        "1"
    );

    site.onec.edit(ORDER, &guid(10), |order| order.set("Срочно", true));
    site.pritok.with("PRITOK_EXCLUDE_FIELDS", "*.Комментарий").ok(&["--once"]).await;
    assert_eq!(
        site.db
            .text(
                "SELECT data ? 'Kommentarij', data ? 'Status' FROM pritok_versions ORDER BY id DESC LIMIT 1"
            )
            .await,
        "f|t"
    );
}

#[tokio::test]
async fn a_moment_whose_versions_may_be_missing_is_refused() {
    let site = shop().await;
    site.once().await;
    let (before, pritok) = (now(&site.db).await, site.pritok.with("PRITOK_HISTORY", PRODUCTS));
    let refusal =
        async |at: &str| error_of(&site.db, &format!("SELECT FROM История.Номенклатура({at})")).await;
    for name in ["green tea", "black tea"] {
        site.put_product(1, name);
        pritok.ok(&["--once"]).await;
    }
    assert!(refusal(&format!("'{before}'")).await.contains("is complete only since"));
    let names = "SELECT string_agg(Наименование, ', ' ORDER BY valid_from) FROM История.Номенклатура";
    assert_eq!(site.db.text(names).await, "tea, green tea, black tea");

    let age = "UPDATE pritok_histories SET kept_since = '2020-01-01';
               UPDATE pritok_versions SET valid_from = '2020-01-01', valid_to = now() - interval '31 days' WHERE data ->> 'Description' = 'tea'";
    site.db.execute(age).await;
    pritok.with("PRITOK_HISTORY_RETENTION_DAYS", 30).ok(&["--once"]).await;
    assert_eq!(site.db.text(names).await, "green tea, black tea");
    assert!(refusal("now() - interval '31 days'").await.contains("is complete only since"));

    site.once().await;
    assert_eq!(
        site.db.text("SELECT count(*) FROM История.Номенклатура(now())").await,
        "1",
        "it lacks the setting"
    );
    site.pritok.with("PRITOK_HISTORY", "Документ.*").ok(&["--once"]).await.logged("is not in `history`");
    assert!(refusal("now()").await.contains("is not being kept"));
    assert_eq!(site.db.text(names).await, "green tea, black tea");
    site.pritok.ok(&["views", "drop"]).await;
    assert_eq!(site.db.text("SELECT count(*) FROM pritok_histories").await, "0");
}

#[tokio::test]
async fn a_table_of_sql_server_keeps_its_changed_and_deleted_rows() {
    let mut clinic = Clinic::new().await;
    clinic.pritok = clinic.pritok.with("PRITOK_HISTORY", "Pat*");
    clinic.journaled("Patients").await;
    clinic.put("Patients", 1, "Анна").await;
    let mut expected = Vec::new();
    for (step, shown) in
        ["1|Анна\n2|Борис", "1|Анна\n2|Борис Петрович", "2|Борис Петрович"].into_iter().enumerate()
    {
        match step {
            0 => clinic.put("Patients", 2, "Борис").await,
            1 => clinic.put("Patients", 2, "Борис Петрович").await,
            _ => clinic.remove("Patients", 1).await,
        }
        clinic.once().await;
        expected.push((now(&clinic.db).await, shown));
    }
    for (at, shown) in expected {
        assert_eq!(
            clinic
                .db
                .text(&format!(r#"SELECT "Id", "Name" FROM История."Patients"('{at}') ORDER BY 1"#))
                .await,
            shown
        );
    }
    assert_eq!(clinic.db.text(r#"SELECT count(*) FROM История."Patients""#).await, "3");
}
