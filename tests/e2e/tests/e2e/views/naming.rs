//! What the views show, and under which names.

use onec_sim::presets::{self, COUNTERPARTIES, ORDER, PLAN, PRODUCTS};
use onec_sim::{Config, Kind, Object, Options, Plan, Record, Simulator, guid};
use pritok_e2e::manual::code_blocks;
use pritok_e2e::{DATE, Site, recordings};

use super::books::{self, LEDGER, MOMENTS, PRICES};
use super::{as_role, error_of, new_role, shop, with_views};

#[tokio::test]
async fn documents_parts_and_registers_have_their_1c_names_and_readable_references() {
    let site = shop().await;
    site.onec.edit(ORDER, &guid(10), |order| order.composite("ДокументОснование", "Edm.String", "письмо"));
    site.once().await;
    for (query, expected) in [
        (
            "SELECT Номер, Дата, Контрагент, СуммаДокумента FROM Документ.ЗаказКлиента WHERE Проведен",
            "10|2026-03-05 10:00:00|Ромашка|4.5",
        ),
        ("SELECT Номенклатура, sum(Количество) FROM Документ.ЗаказКлиента_Товары GROUP BY 1", "tea|3"),
        (
            "SELECT Номенклатура, sum(ЗаказаноОстаток) FROM Остатки.ЗаказыКлиентов('2026-07-01') GROUP BY 1",
            "tea|3",
        ),
        (
            "SELECT ДокументОснование, ДокументОснование_Ссылка, ДокументОснование_Тип FROM Документ.ЗаказКлиента",
            "письмо|NULL|Строка",
        ),
        (
            "SELECT DISTINCT Регистратор, Регистратор_Тип, ВидДвижения FROM РегистрНакопления.ЗаказыКлиентов",
            "ЗаказКлиента 10 от 05.03.2026 10:00:00|Документ.ЗаказКлиента|Приход",
        ),
        ("SELECT Код, Наименование, Родитель, ЭтоГруппа FROM Справочник.Номенклатура", "00001|tea|NULL|f"),
        ("SELECT count(*) FROM Документ.ЗаказКлиента JOIN Документ.ЗаказКлиента_Товары USING (Ссылка)", "2"),
    ] {
        assert_eq!(site.db.text(query).await, expected, "{query}");
    }
    let plan = site
        .db
        .text("EXPLAIN SELECT Номенклатура_Ссылка, Регистратор_Тип FROM РегистрНакопления.ЗаказыКлиентов")
        .await;
    assert!(!plan.contains("Join") && !plan.contains("Loop"), "{plan}");
    let plan = site.db.text("EXPLAIN SELECT Контрагент_Ссылка FROM Документ.ЗаказКлиента").await;
    assert!(!plan.contains("Catalog_") && !plan.contains("pritok_reference_names"), "{plan}");
    assert_eq!(site.pritok.ok(&["status", "--json"]).await.json()["problems"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn what_is_only_marked_for_deletion_stays_and_what_is_deleted_goes() {
    let site = shop().await;
    let shown = async || {
        site.once().await;
        let lines = "SELECT string_agg(Номенклатура || Количество, ' ' ORDER BY НомерСтроки) FROM Документ.ЗаказКлиента_Товары";
        site.db
            .text(&format!("SELECT ПометкаУдаления, Контрагент, ({lines}) FROM Документ.ЗаказКлиента"))
            .await
    };
    let mark =
        |is_marked: bool| site.onec.edit(ORDER, &guid(10), |order| order.set("DeletionMark", is_marked));
    let keep_lines = |count: usize| {
        site.onec.edit(ORDER, &guid(10), |order| {
            order.clone().part("Товары", order.rows("Товары")[..count].to_vec())
        })
    };
    assert_eq!(shown().await, "f|Ромашка|tea1 tea2");
    site.onec.edit(PRODUCTS, &guid(1), |product| product.set("DeletionMark", true));
    site.onec.delete(COUNTERPARTIES, &Record::object(&guid(5)));
    mark(true);
    assert_eq!(shown().await, "t|Ромашка|tea1 tea2");
    assert_eq!(site.db.text("SELECT (SELECT count(*) FROM Справочник.Контрагенты), ПометкаУдаления FROM Справочник.Номенклатура").await, "0|t");
    keep_lines(1);
    assert_eq!(shown().await, "t|Ромашка|tea1");
    mark(false);
    assert_eq!(shown().await, "f|Ромашка|tea1");
    keep_lines(0);
    assert_eq!(shown().await, "f|Ромашка|NULL");
    mark(true);
    assert_eq!(shown().await, "t|Ромашка|NULL");
    site.onec.delete(ORDER, &Record::object(&guid(10)));
    assert_eq!(shown().await, "");

    site.put_product(2, "coffee");
    site.onec.delete_unregistered(PRODUCTS, &Record::object(&guid(1)));
    site.pritok.ok(&["full-load", PRODUCTS, "--mark-missing"]).await;
    assert_eq!(site.db.text("SELECT Наименование FROM Справочник.Номенклатура").await, "coffee");
}

#[tokio::test]
async fn an_upgrade_finds_the_rows_that_are_only_marked() {
    let site = shop().await;
    site.post_order(11, &[1, 2, 3]);
    site.post_order(12, &[]);
    site.once().await;
    site.post_order(11, &[1]);
    site.once().await;
    (10..=12).for_each(|order| site.onec.edit(ORDER, &guid(order), |order| order.set("DeletionMark", true)));
    site.once().await;
    let marked = "SELECT ref, table_name, lines FROM pritok_marked_rows WHERE lines > 0 ORDER BY 1, 2";
    let recorded = site.db.rows(marked).await;
    assert_eq!(recorded.len(), 5);
    let script = std::fs::read_to_string(
        pritok_e2e::project_root().join("host/src/warehouse/migrations/0003_marked_rows.sql"),
    );
    site.db
        .execute("DROP TABLE pritok_marked_rows, pritok_followed_objects, pritok_followed_keys CASCADE")
        .await;
    site.db.execute(&script.unwrap()).await;
    assert_eq!(site.db.rows(marked).await, recorded);
}

async fn read_every_view(site: &Site) {
    let views = "SELECT format('%I.%I', schema_name, name) || CASE arguments WHEN '' THEN '' ELSE '()' END FROM pritok_views";
    let views = site.db.rows(views).await;
    assert!(views.len() > 5, "{views:?}");
    for view in views {
        site.db.execute(&format!("SELECT * FROM {view}")).await;
    }
}

#[tokio::test]
async fn every_class_gets_its_schema_and_empty_values_are_null() {
    let site = with_views(presets::every_class()).await;
    site.onec.write_all(presets::every_class_samples());
    site.onec.write("Catalog_Items", Record::object(&guid(50)));
    site.onec.write("InformationRegister_Prices", Record::new().set("Period", DATE).set("Price", 1));
    site.once().await;
    read_every_view(&site).await;
    for (query, expected) in [
        (
            "SELECT Since, Analog, Origin, Origin_Тип, Photo FROM Справочник.Items ORDER BY 1",
            "2025-04-17 11:30:05|Чайник «Ока»|2.5|Число|AAEC/w==\nNULL|NULL|NULL|NULL|NULL",
        ),
        ("SELECT Item, Item_Ссылка IS NULL FROM СрезПоследних.Prices ORDER BY 1", "Чайник «Ока»|f\nNULL|t"),
        ("SELECT Значение FROM Константа.CompanyName", "ООО «Пристань»"),
        ("SELECT Код, Вид FROM ПланСчетов.Main", "001|Активный"),
        ("SELECT ВидСубконто FROM ПланСчетов.Main_ВидыСубконто", "Товар"),
        ("SELECT СчетДт, ItemКт, QuantityКт FROM РегистрБухгалтерии.Ledger", "001|Чайник «Ока»|2"),
        ("SELECT БизнесПроцесс FROM Задача.Errand", "Approval 17 от 17.04.2025 11:30:05"),
        (
            "SELECT Регистратор, SumОборот FROM РегистрНакопления.Revenue r, Обороты.Revenue()",
            "Sale 17 от 17.04.2025 11:30:05|250.5",
        ),
    ] {
        assert_eq!(site.db.text(query).await, expected, "{query}");
    }
}

#[tokio::test]
async fn a_long_name_works_as_typed_and_is_never_taken_for_another() {
    const LONG: &str = "РаспределениеРасходовБудущихПериодов";
    let (document, field) = (format!("Document_{LONG}"), "ОтветственныйЗаРаспределениеРасходов");
    let object = Object::document(LONG).field(field, Kind::reference(&document));
    let object = object.part("Затраты", [("А", Kind::Int32)]).part("Статьи", [("А", Kind::Int32)]);
    let site = with_views(Config::new().object(object).plan(Plan::new(PLAN))).await;
    let record =
        Record::object(&guid(1)).set("Number", 7).set("Date", DATE).set(&format!("{field}_Key"), guid(1));
    site.onec.write(&document, record.part("Статьи", [Record::new(), Record::new()]));
    site.once().await;
    let query = format!("SELECT {field} FROM Документ.{LONG}");
    assert_eq!(site.db.text(&query).await, format!("{LONG} 7 от 05.03.2026 10:00:00"));
    let lines = "SELECT count(*) FROM Документ.РаспРасхБудущихПериодов_Статьи";
    assert_eq!(site.db.text(lines).await, "2");
    let error = error_of(&site.db, &format!("SELECT count(*) FROM Документ.{LONG}_Статьи")).await;
    assert!(error.contains("Write РаспРасхБудущихПериодов_Статьи instead"), "{error}");
    let error = error_of(&site.db, &format!("SELECT {field}_Ссылка FROM Документ.{LONG}")).await;
    assert!(error.contains("Write ОтвеЗаРаспРасходов_Ссылка instead"), "{error}");
    site.pritok.ok(&["views", "list"]).await.printed(&format!("{field}_Ссылка is ОтвеЗаРаспРасходов_Ссылка"));

    site.onec.alter(&document, |object| object.part("Статус", [("А", Kind::Int32)]));
    site.onec.edit(&document, &guid(1), |record| record);
    site.once().await;
    assert_eq!((site.db.text(lines).await, site.db.rows(&query).await.len()), ("2".to_owned(), 1));
}

#[tokio::test]
async fn the_list_says_what_to_load_or_publish_and_a_setting_names_a_target() {
    let site = with_views(
        presets::trade().alter(ORDER, |order| order.field("Партнер", Kind::reference("Catalog_Скрытый"))),
    )
    .await;
    site.post_order(10, &[1]);
    site.onec
        .edit(ORDER, &guid(10), |order| order.set("Партнер_Key", guid(5)).set("Контрагент_Key", guid(5)));
    site.onec.write_unregistered(COUNTERPARTIES, Record::object(&guid(5)).set("Description", "Ромашка"));
    site.once().await;
    let names = "SELECT Контрагент, Партнер FROM Документ.ЗаказКлиента";
    assert_eq!(site.db.text(names).await, "NULL|NULL");
    let list = site.pritok.ok(&["views", "list"]).await.printed("0 of 4 references");
    list.printed("  Справочник.Контрагенты (references: 1)").printed("  Документ.ЗаказКлиента.Партнер");

    let by_hand = site
        .pritok
        .with("PRITOK_VIEWS_REFERENCES", "*.Партнер = Справочник.Контрагенты, *.Нет=Справочник.Контрагенты");
    by_hand.ok(&["full-load", "Справочник.Контрагенты"]).await;
    assert_eq!(site.db.text(names).await, "Ромашка|Ромашка");
    let doctor = by_hand
        .with("PRITOK_TOTALS", "РегистрНакопления.ЗаказыКлиента")
        .ok(&["doctor", "--only", "database"])
        .await;
    doctor.printed("matches no field").printed("did you mean AccumulationRegister_ЗаказыКлиентов");
    for (variable, value, message) in [
        ("PRITOK_VIEWS_REFERENCES", "Документ.Заказ.Партнер", "OBJECT.FIELD=TARGET"),
        ("PRITOK_VIEWS_PREFIX", "my base", "such as erp_"),
    ] {
        site.pritok.with(variable, value).run(&["--once"]).await.exited(2).logged(message);
    }
}

#[tokio::test]
async fn the_role_reads_all_views_and_nothing_else_and_others_read_none() {
    let site = shop().await;
    let (analyst, stranger) = (new_role(&site.db, "analyst").await, new_role(&site.db, "stranger").await);
    let settings = [
        ("PRITOK_VIEWS_PREFIX", "ERP_"),
        ("CDC1C_DB_SCHEMA", "raw"),
        ("PRITOK_TOTALS", "*"),
        ("PRITOK_HISTORY", "Документ.*"),
    ];
    let pritok =
        settings.into_iter().fold(site.pritok.clone(), |pritok, (name, value)| pritok.with(name, value));
    pritok
        .with("PRITOK_VIEWS_ROLE", "nobody_here")
        .run(&["--once"])
        .await
        .exited(1)
        .logged("the role nobody_here");
    pritok.with("PRITOK_VIEWS_ROLE", &analyst).ok(&["--once"]).await;
    site.db.execute(&format!("GRANT USAGE ON SCHEMA ERP_Остатки, ERP_История TO {stranger}")).await;
    for from in [
        "ERP_Остатки.ЗаказыКлиентов",
        "ERP_Остатки.ЗаказыКлиентов('2027-01-01')",
        "ERP_История.ЗаказКлиента_Товары(now())",
    ] {
        let query = format!("SELECT DISTINCT Номенклатура FROM (SELECT * FROM {from} OFFSET 0) t");
        assert_eq!(site.db.text(&as_role(&analyst, &query)).await, "tea");
        assert!(
            error_of(&site.db, &as_role(&stranger, &query)).await.contains("permission denied"),
            "{from}"
        );
    }
    assert!(
        error_of(&site.db, &as_role(&analyst, r#"TABLE raw."Catalog_Nomenklatura""#))
            .await
            .contains("permission denied")
    );
}

#[tokio::test]
async fn the_recordings_of_a_real_1c_give_views_with_its_rows() {
    let Some(folder) = recordings() else { return };
    let onec = Simulator::replay(&folder, Options::default()).await.unwrap();
    let site = Site::around(onec).await;
    let pritok = site.pritok.with("PRITOK_VIEWS", true);
    for _ in 1..=3 {
        pritok.ok(&["--once"]).await;
    }
    let raw = r#"SELECT n."Description", sum(r."Zakazano") FROM "AccumulationRegister_ZakazyKlientov" r
                 LEFT JOIN "Catalog_Nomenklatura" n ON n."Ref_Key" = r."Nomenklatura_Key" WHERE NOT r.is_deleted_or_empty GROUP BY 1 ORDER BY 1"#;
    let balances =
        "SELECT Номенклатура, sum(ЗаказаноОстаток) FROM Остатки.ЗаказыКлиентов GROUP BY 1 ORDER BY 1";
    let before = site.db.rows(balances).await;
    assert!(!before.is_empty() && before == site.db.rows(raw).await, "{before:?}");
    pritok.ok(&["--once"]).await;
    assert_ne!(site.db.rows(balances).await, before, "the last package unposts an order");
    assert_eq!(site.db.rows(balances).await, site.db.rows(raw).await);
    let orders =
        "SELECT count(*), count(Контрагент), count(*) FILTER (WHERE Проведен) FROM Документ.ЗаказКлиента";
    let raw = r#"SELECT count(*), count(c."Description"), count(*) FILTER (WHERE "Posted") FROM "Document_ZakazKlienta"
                 LEFT JOIN "Catalog_Kontragenty" c ON c."Ref_Key" = "Kontragent_Key""#;
    assert_eq!(site.db.text(orders).await, site.db.text(raw).await);
    read_every_view(&site).await;
}

#[tokio::test]
async fn every_query_of_the_analysts_page_returns_rows() {
    let site = with_views(books::add_to(presets::trade())).await;
    let pritok = site.pritok.with("PRITOK_EXT_DIMENSIONS", LEDGER).with("PRITOK_HISTORY", ORDER);
    site.put_product(1, "tea");
    site.post_order(10, &[1, 2]);
    books::write_catalogs(&site.onec);
    books::post(&site.onec, LEDGER, 100, [books::entry(MOMENTS[7], 5, 1)]);
    books::post(&site.onec, PRICES, 100, [books::receipt(MOMENTS[0], 1, 1).set("Цена", 3)]);
    pritok.ok(&["--once"]).await;
    let queries = code_blocks("query-1c-data.md", "sql");
    assert!(queries.len() >= 8);
    for query in queries.iter().flat_map(|block| block.split_terminator(";\n")) {
        assert!(!site.db.rows(query).await.is_empty(), "{query}");
    }
}

#[tokio::test]
async fn the_views_of_another_warehouse_are_never_replaced_and_a_renamed_warehouse_keeps_its_own() {
    let site = with_views(presets::trade()).await;
    site.put_product(1, "first");
    site.pritok.with("CDC1C_DB_SCHEMA", "one").ok(&["--once"]).await;
    let other = Site::between(onec_sim::Simulator::start(presets::trade()).await, site.db.clone());
    other.put_product(1, "second");
    let pritok = other.pritok.with("PRITOK_VIEWS", true).with("CDC1C_DB_SCHEMA", "two");
    pritok
        .run(&["full-load", "Справочник.Номенклатура"])
        .await
        .exited(1)
        .logged("belongs to another warehouse");
    assert_eq!(site.db.text("SELECT Наименование FROM Справочник.Номенклатура").await, "first");

    // As after a restore under another name.
    site.db.execute("ALTER SCHEMA one RENAME TO moved; UPDATE moved.pritok_views SET object_id = 1").await;
    site.pritok.with("CDC1C_DB_SCHEMA", "moved").ok(&["views", "update"]).await;
}

#[tokio::test]
async fn a_field_that_is_only_named_like_the_period_has_null_for_the_empty_date() {
    let site = with_views(presets::trade()).await;
    site.onec.alter(ORDER, |order| order.field("Период", onec_sim::Kind::Date));
    site.post_order(1, &[1]);
    site.once().await;
    assert_eq!(site.db.text("SELECT Период FROM Документ.ЗаказКлиента").await, "NULL");
}
