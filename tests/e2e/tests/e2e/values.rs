//! From 1C's types and texts to tables and cells.

use onec_sim::presets::{self, ORDER, ORDERED, PLAN, PRODUCTS};
use onec_sim::{Config, EMPTY_GUID, Fault, Kind, Object, Plan, Record, RequestKind, guid};
use pritok_e2e::Site;

async fn every_class() -> Site {
    let site = Site::of(presets::every_class()).await;
    site.onec.write_all(presets::every_class_samples());
    site
}

#[tokio::test]
async fn every_class_and_every_type_is_stored() {
    let site = every_class().await;
    site.once().await;
    site.assert_mirrored().await;
    let item = r#"SELECT pg_typeof("Shelf"), pg_typeof("Batch"), "Serial", "Weight", pg_typeof("Since"), "Origin",
                         "Origin_Type", "Origin_Guid", "Allowed" -> 'Types', "Place", "Photo_Type" FROM "Catalog_Items""#;
    assert_eq!(
        site.db.text(item).await,
        "smallint|integer|9007199254740993|12345678901234567890.123456789|timestamp without time zone|2.5|Double|NULL|\
         [\"Edm.String\", \"Edm.Boolean\"]|POINT(37.6 55.7)|application/octet-stream"
    );
    let ledger = r#"SELECT "QuantityDr", "QuantityCr", "ItemDr_Key", pg_typeof("Recorder") FROM "AccountingRegister_Ledger""#;
    assert_eq!(site.db.text(ledger).await, "NULL|2|NULL|uuid");
    let indexed = "SELECT count(*) FILTER (WHERE indexdef LIKE '%(merged_on)') = count(DISTINCT tablename)
                   FROM pg_indexes WHERE tablename ~ '^[A-Z]'";
    assert_eq!(site.db.text(indexed).await, "t");
}

#[tokio::test]
async fn an_idle_rewrite_of_any_class_is_no_change() {
    let site = every_class().await;
    site.once().await;
    let before = site.row_versions().await;
    site.onec.write_all(presets::every_class_samples());
    site.once().await.logged("0 rows inserted, 0 updated, 0 flagged");
    assert_eq!(site.row_versions().await, before);
}

#[tokio::test]
async fn merged_on_moves_on_the_changed_row_alone_and_takes_the_version_along() {
    let site = Site::trade().await;
    site.post_order(7, &[1, 2]);
    site.once().await;
    site.post_order(7, &[1, 3]);
    site.once().await;
    let lines = r#"SELECT "Zakazano", merged_on > inserted_on, exchange_message_no
                   FROM "AccumulationRegister_ZakazyKlientov" ORDER BY "LineNumber""#;
    assert_eq!(site.db.rows(lines).await, ["1|f|1", "3|t|2"]);
    site.assert_mirrored().await;
}

#[tokio::test]
async fn an_emptied_value_replaces_the_old_one_however_it_is_sent() {
    let site = Site::trade().await;
    let filled = || {
        Record::object(&guid(1))
            .set("Артикул", "A-1")
            .set("Parent_Key", guid(2))
            .set("Description", " padded  ")
    };
    let cells = r#"SELECT "Artikul", "Parent_Key" IS NULL, "Description" FROM "Catalog_Nomenklatura""#;
    for emptied in ["<d:Артикул/>", "<d:Артикул></d:Артикул>", "<d:Артикул m:null=\"true\"/>", ""]
    {
        site.onec.write(PRODUCTS, filled());
        site.once().await;
        assert_eq!(site.db.text(cells).await, "A-1|f| padded  ");
        site.onec.write(PRODUCTS, filled().set("Parent_Key", EMPTY_GUID));
        site.onec.fail_once(
            RequestKind::Select,
            Fault::rewrite(move |body| body.replace("<d:Артикул>A-1</d:Артикул>", emptied)),
        );
        site.once().await;
        assert_eq!(site.db.text(cells).await, "NULL|t| padded  ", "{emptied:?}");
    }
}

#[tokio::test]
async fn random_decimals_keep_every_digit() {
    let site = Site::of(presets::every_class()).await;
    let mut random = fastrand::Rng::with_seed(38);
    for number in 0..400 {
        let mut digits = |most| {
            (0..random.usize(0..most))
                .map(|_| char::from(*random.choice(b"0000123456789").unwrap()))
                .collect::<String>()
        };
        let (whole, fraction) = (digits(20), digits(20));
        let whole =
            if whole.trim_start_matches('0').is_empty() { "0" } else { whole.trim_start_matches('0') };
        let text = format!("{}{whole}.{fraction}1", if number % 2 == 0 { "-" } else { "" });
        let text = if number % 5 == 0 { format!("7{}", whole.repeat(2)) } else { text };
        site.onec.write("Catalog_Items", Record::object(&guid(number)).set("Weight", text));
    }
    site.once().await;
    site.assert_mirrored().await;
}

#[tokio::test]
async fn composite_empty_and_unknown_key_fields_keep_rows_apart() {
    let register = Object::information_register("Keys")
        .dimension("Any", Kind::Composite)
        .dimension("Item", Kind::Uuid)
        .dimension("Time", Kind::Edm("Edm.Time".into()))
        .resource("N", Kind::Int64);
    let site = Site::of(Config::new().plan(Plan::new(PLAN)).object(register)).await;
    let rows = [
        Record::new(),
        Record::new().composite("Any", "Edm.String", "1"),
        Record::new().composite("Any", "Edm.Double", "1"),
        Record::new().reference("Any", "Catalog_A", &guid(1)),
        Record::new().reference("Any", "Catalog_B", &guid(1)),
        Record::new().set("Time", "PT1H"),
    ];
    site.onec
        .write_all(rows.into_iter().zip(1..).map(|(row, n)| ("InformationRegister_Keys", row.set("N", n))));
    site.once().await;
    site.assert_mirrored().await;
    let first = r#"SELECT "Any", "Any_Type", "Item", "Time" FROM "InformationRegister_Keys" WHERE "N" = 1"#;
    assert_eq!(site.db.text(first).await, format!("|Undefined|{EMPTY_GUID}|"));
    let with_guid = r#"SELECT "N" FROM "InformationRegister_Keys" WHERE "Any_Guid" IS NOT NULL ORDER BY 1"#;
    assert_eq!(site.db.rows(with_guid).await, ["4", "5"]);
}

/// Removes each `<d:name>…</d:name>` that lies inside a collection's row.
fn without_in_rows(body: &str, name: &str) -> String {
    let strip = |row: &str| match row
        .find(&format!("<d:{name}>"))
        .filter(|start| row.find("</d:element>").is_some_and(|end| *start < end))
    {
        Some(start) => {
            format!("{}{}", &row[..start], row[start..].split_once(&format!("</d:{name}>")).unwrap().1)
        }
        None => row.to_owned(),
    };
    let mut pieces = body.split("<d:element");
    let head = pieces.next().unwrap().to_owned();
    pieces.fold(head, |text, row| text + "<d:element" + &strip(row))
}

#[tokio::test]
async fn rows_take_their_owner_and_recorder_from_the_entry() {
    let site = Site::trade().await;
    site.post_order(7, &[1, 2]);
    site.onec.fail_once(
        RequestKind::Select,
        Fault::rewrite(|body| {
            let bare = without_in_rows(&without_in_rows(&body, "Recorder"), "Recorder_Type");
            assert_eq!(bare.matches("<d:Recorder>").count(), 1);
            bare
        }),
    );
    site.once().await;
    site.assert_mirrored().await;
}

#[tokio::test]
async fn when_a_key_comes_twice_the_later_entry_wins_whole() {
    let site = Site::trade().await;
    site.post_order(7, &[1, 2, 3]);
    let earlier = std::sync::Arc::new(std::sync::Mutex::new(String::new()));
    let kept = earlier.clone();
    site.onec.fail_once(
        RequestKind::Select,
        Fault::rewrite(move |body| {
            *kept.lock().unwrap() = body.replace("</feed>", "");
            "broken"
        }),
    );
    site.once_failing().await;
    site.post_order(7, &[9]);
    site.onec.fail_once(
        RequestKind::Select,
        Fault::rewrite(move |body| {
            format!("{}{}", earlier.lock().unwrap(), &body[body.find("<entry").unwrap()..])
        }),
    );
    site.once().await.logged("4 entries");
    site.assert_mirrored().await;
}

#[tokio::test]
async fn an_entry_larger_than_every_buffer_is_stored() {
    let site = Site::trade().await;
    site.post_order(7, &(1..=25_000).collect::<Vec<_>>());
    site.put_product(1, &"длинное имя ".repeat(300_000));
    site.once().await;
    let sums = r#"SELECT count(*), sum("Zakazano"), (SELECT length("Description") FROM "Catalog_Nomenklatura")
                  FROM "AccumulationRegister_ZakazyKlientov""#;
    assert_eq!(site.db.text(sums).await, "25000|312512500|3600000");
}

#[tokio::test]
async fn names_that_collide_get_columns_of_their_own_and_keep_them() {
    let long = "ОченьДлинноеИмяРеквизитаКотороеНеПомещаетсяВШестьдесятТриБайта";
    let (first, second) = (format!("{long}Один"), format!("{long}Два"));
    let fields = ["Объем", "Обем", "мергед_он", "xmin", &first, &second];
    let catalog = |name, fields: &[&str]| {
        fields.iter().fold(Object::catalog(name), |catalog, field| catalog.field(field, Kind::String))
    };
    let site = Site::of(
        Config::new().plan(Plan::new(PLAN)).object(catalog("Ель", &fields)).object(catalog("Эль", &[])),
    )
    .await;
    let write = |mark: &str| {
        let record = fields
            .iter()
            .fold(Record::object(&guid(1)), |record, field| record.set(field, format!("{field}{mark}")));
        site.onec.write("Catalog_Ель", record);
    };
    write("1");
    site.once().await;

    // Were names worked out afresh, the newcomer would now take the freed one.
    site.onec.alter("Catalog_Ель", |catalog| catalog.without("Объем"));
    write("2");
    site.onec.write("Catalog_Эль", Record::object(&guid(2)));
    site.once().await;
    site.assert_mirrored().await;
    assert_eq!(site.db.text(r#"SELECT "Obem" FROM "Catalog_El""#).await, "Объем1");
}

#[tokio::test]
async fn names_and_texts_from_1c_never_become_sql() {
    let site = Site::trade().await;
    site.db.execute("CREATE TABLE bystander ()").await;
    let pritok = site.pritok.with("CDC1C_DB_SCHEMA", "we\"ird '; schema");
    let text = r#"'); DROP TABLE bystander; -- \ " $1 {schema}"#;
    let name = "X&quot;';DROP TABLE bystander;--\\";
    site.onec.write(ORDER, Record::object(&guid(7)).set("Комментарий", text));
    site.onec.write(ORDERED, Record::record_set(ORDER, &guid(7), []));
    site.onec.fail_always(
        RequestKind::Metadata,
        Fault::rewrite(move |body| body.replace("ЗаказКлиента", name).replace("Статус", name)),
    );
    site.onec.fail_once(
        RequestKind::Select,
        Fault::rewrite(move |body| {
            let body = body.replace(
                "term=\"StandardODATA.Document_ЗаказКлиента",
                &format!("term=\"StandardODATA.Document_{name}"),
            );
            body.replace("<d:Статус/>", "")
        }),
    );
    pritok.ok(&["--once"]).await;
    let stored = r#"SELECT "Kommentarij", "X""';DROP TABLE bystander;--\" FROM "we""ird '; schema"."Document_X""';DROP TABLE bystander;--\""#;
    assert_eq!(site.db.text(stored).await, format!("{text}|NULL"));
    assert_eq!(site.db.text("SELECT count(*) FROM bystander").await, "0");
}
