//! Views follow the configuration, keep what people have built on them, and never hold up a package.

use onec_sim::presets::{COUNTERPARTIES, ORDER, ORDERED};
use onec_sim::{Kind, Record, guid};

use super::{as_role, error_of, new_role, shop};

const VIEW_ERROR: &str = "SELECT error IS NOT NULL FROM pritok_jobs WHERE (kind, name) = ('views', 'views')";

#[tokio::test]
async fn grants_and_dependent_views_survive_new_removed_and_retyped_fields() {
    let mut site = shop().await;
    site.pritok = site.pritok.with("PRITOK_TOTALS", ORDERED);
    site.once().await;
    let reader = new_role(&site.db, "reader").await;
    let own = format!(
        "CREATE VIEW orders AS SELECT Номер, Контрагент, Статус FROM Документ.ЗаказКлиента;
         CREATE VIEW open AS SELECT КодСтроки, ЗаказаноОстаток FROM Остатки.ЗаказыКлиентов('2027-01-01');
         GRANT USAGE ON SCHEMA Документ, Остатки TO {reader}; GRANT SELECT ON orders, open, Документ.ЗаказКлиента TO {reader};
         GRANT EXECUTE ON FUNCTION Остатки.ЗаказыКлиентов TO {reader}"
    );
    site.db.execute(&own).await;
    site.onec.alter(ORDER, |order| {
        let order = order.field("Срок", Kind::Date).without("Статус").retype("Number", Kind::Int64);
        order.retype("Date", Kind::String).retype("Контрагент", Kind::Composite)
    });
    site.onec.alter(ORDERED, |register| {
        register.retype("КодСтроки", Kind::String).dimension("Склад", Kind::String)
    });
    site.post_order(10, &[4]);
    site.onec.edit(ORDER, &guid(10), |order| {
        order.set("Срок", "2026-04-01T00:00:00").reference("Контрагент", COUNTERPARTIES, &guid(5))
    });
    site.once().await;
    for (query, expected) in [
        ("SELECT pg_typeof(Номер), * FROM orders", "bigint|10|Ромашка|NULL"),
        ("SELECT pg_typeof(КодСтроки), * FROM open", "text|1|4"),
        (
            "SELECT Срок, Контрагент_Тип FROM Документ.ЗаказКлиента",
            "2026-04-01 00:00:00|Справочник.Контрагенты",
        ),
        ("SELECT Склад, ЗаказаноОстаток FROM Остатки.ЗаказыКлиентов()", "NULL|4"),
    ] {
        assert_eq!(site.db.text(&as_role(&reader, query)).await, expected, "{query}");
    }
    assert_eq!(site.db.text("SELECT count(*) FROM pritok_monthly_totals").await, "1");
}

#[tokio::test]
async fn a_package_goes_on_while_a_view_is_read_or_cannot_be_made() {
    let site = shop().await;
    let daemon = site.pritok.start(&[]);
    site.db.wait_for("SELECT Контрагент FROM Документ.ЗаказКлиента", "Ромашка").await;

    // The new catalog needs a new query in the view that is being read.
    site.onec.reconfigure(|config| config.object(onec_sim::Object::catalog("Склады")));
    site.onec.alter(ORDER, |order| order.field("Склад", Kind::reference("Catalog_Склады")));
    site.onec.edit(ORDER, &guid(10), |order| order.set("Склад_Key", guid(7)));
    site.db.wait_for("SELECT Склад FROM Документ.ЗаказКлиента", "NULL").await;
    let reader = site.db.hold("SELECT * FROM Документ.ЗаказКлиента").await;
    site.onec.write("Catalog_Склады", Record::object(&guid(7)).set("Description", "Главный"));
    site.db.wait_for(VIEW_ERROR, "t").await;
    site.post_order(11, &[1]);
    site.wait_until_drained().await;
    drop(reader);
    site.db.wait_for("SELECT max(Склад) FROM Документ.ЗаказКлиента", "Главный").await;

    site.db.execute("CREATE VIEW doubled AS SELECT СуммаДокумента * 2 FROM Документ.ЗаказКлиента").await;
    site.onec.alter(ORDER, |order| order.retype("СуммаДокумента", Kind::String));
    site.onec.edit(ORDER, &guid(10), |order| order.set("СуммаДокумента", "много"));
    site.wait_until_drained().await;
    daemon.wait_for_log("the view public.doubled cannot be recreated").await;
    assert!(error_of(&site.db, "TABLE doubled").await.contains("has just changed a type"));
    site.db.execute("DROP VIEW doubled").await;
    site.pritok.ok(&["wait"]).await;
    assert_eq!(site.db.text("SELECT max(СуммаДокумента) FROM Документ.ЗаказКлиента").await, "много");

    site.db.execute("DROP SCHEMA Остатки CASCADE").await;
    site.db.wait_for("SELECT sum(ЗаказаноОстаток) FROM Остатки.ЗаказыКлиентов()", "4").await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_object_that_is_not_ours_is_never_replaced_or_dropped() {
    let site = shop().await;
    site.db
        .execute("CREATE SCHEMA Справочник; CREATE VIEW Справочник.Номенклатура AS SELECT 'mine' AS owner")
        .await;
    site.once_failing().await.logged("cannot make Справочник.Номенклатура: it exists, and is not Pritok's");
    assert_eq!(site.onec.node().pending(), 0);
    site.db
        .execute(
            "DROP VIEW Справочник.Контрагенты; CREATE TABLE Справочник.Контрагенты AS SELECT 'mine' AS owner",
        )
        .await;
    site.once_failing().await.logged("shows 1 more");
    assert_eq!(site.db.text("SELECT count(*) FROM Документ.ЗаказКлиента").await, "1");

    // Without the setting, nothing keeps the views current, and the status says so.
    let off = site.pritok.with("PRITOK_VIEWS", false);
    site.put_product(2, "coffee");
    off.ok(&["--once"]).await;
    assert!(off.run(&["status", "--json"]).await.stdout.contains("views_unrun"));
    site.db.execute("CREATE VIEW mine AS TABLE Документ.ЗаказКлиента").await;
    off.run(&["views", "drop"]).await.exited(1).logged("view mine depends on");
    site.db.execute("DROP VIEW mine").await;
    off.ok(&["views", "drop"]).await;
    assert!(!off.run(&["status", "--json"]).await.stdout.contains("views"));
    let left = "SELECT count(*) FROM pg_class WHERE relnamespace IN ('Документ'::regnamespace, 'Остатки'::regnamespace)";
    assert_eq!(site.db.text(left).await, "0");
    assert_eq!(
        site.db.rows("TABLE Справочник.Номенклатура UNION ALL TABLE Справочник.Контрагенты").await,
        ["mine"; 2]
    );
}

#[tokio::test]
async fn an_excluded_field_leaves_the_views_and_the_names() {
    let site = shop().await;
    site.onec.edit(ORDER, &guid(10), |order| {
        order.reference("ДокументОснование", COUNTERPARTIES, &guid(5)).set("Комментарий", "тайна")
    });
    site.once().await;
    let shown = "SELECT Комментарий, Контрагент, ДокументОснование FROM Документ.ЗаказКлиента";
    assert_eq!(site.db.text(shown).await, "тайна|Ромашка|Ромашка");
    site.pritok
        .with("PRITOK_EXCLUDE_FIELDS", "*.Комментарий, Справочник.Контрагенты.Наименование")
        .ok(&["--once"])
        .await;
    assert_eq!(site.db.text(shown).await, "NULL|NULL|NULL");
}
