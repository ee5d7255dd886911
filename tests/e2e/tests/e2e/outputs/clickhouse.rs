//! Types, names and TLS, on ClickHouse's current engine.

use onec_sim::{Record, presets};
use pritok_e2e::{ClickHouse, Site};

use super::{PRODUCTS, clickhouse_output, compare_clickhouse};
use crate::network::certificates::{AUTHORITY, SERVER};
use crate::network::front;

async fn site_for(clickhouse: &ClickHouse) -> Site {
    let site = Site::trade().await;
    site.pritok.write_config(&clickhouse_output(&clickhouse.client.address, "tables = '*'"));
    site.put_product(1, "1");
    site
}

#[tokio::test]
async fn every_type_arrives_exactly() {
    let Some(clickhouse) = ClickHouse::start().await else { return };
    let site = site_for(&clickhouse).await;
    let (long, wide) = ("я".repeat(9000), format!("-{0}.{0}", "9".repeat(38)));
    let values = [
        ("true", "boolean", "Bool"),
        ("-32768", "smallint", "Int16"),
        ("2147483647", "integer", "Int32"),
        ("-9223372036854775808", "bigint", "Int64"),
        ("1.5", "real", "Float32"),
        ("-0.1", "double precision", "Float64"),
        ("-9999999.99", "numeric(9, 2)", "Decimal(9, 2)"),
        ("123456789012345.678", "numeric(18, 3)", "Decimal(18, 3)"),
        ("-922337203685477.5808", "numeric(19, 4)", "Decimal(19, 4)"),
        ("9999999999999999999999999999.0000000001", "numeric", "Decimal(38, 10)"),
        ("0.33333333333333333333", "numeric", "Decimal(76, 38)"),
        (&wide, "numeric", "Decimal(76, 38)"),
        ("01234567-89ab-cdef-0123-456789abcdee", "uuid", "UUID"),
        ("1899-12-31", "date", "Date32"),
        ("3999-12-31 23:59:59.999999", "timestamp", "DateTime64(6, 'UTC')"),
        ("0025-03-05 10:00:00.000000", "timestamp", "DateTime64(6, 'UTC')"),
        ("10:00:01.5", "time", "String"),
        (r#"{"a": [1]}"#, "jsonb", "String"),
        ("{1,2}", "integer[]", "String"),
        ("bytes", "bytea", "String"),
        ("", "varchar(5)", "String"),
        (&long, "text", "String"),
    ];
    let columns = (0..).zip(&values).map(|(at, (text, ty, _))| format!(r#"'{text}'::{ty} AS "c{at}", "#));
    let others = r#"timestamptz '2026-03-05 10:00+03' AS "a `b` \", date '0001-01-01' AS d, timestamp '0001-01-01' AS t, NULL::numeric AS n"#;
    site.pritok.write_mart(
        "Типы 'x'",
        &format!(r#"SELECT {}{others} FROM "{PRODUCTS}""#, String::from_iter(columns)),
    );
    site.once().await;
    for (at, (text, _, ty)) in values.iter().enumerate() {
        let query = format!("SELECT c{at}, toTypeName(c{at}) FROM dwh.`Типы 'x'` FORMAT TabSeparatedRaw");
        assert_eq!(clickhouse.client.text(&query).await, format!("{text}|Nullable({ty})"));
    }
    let others = clickhouse.client.text("SELECT * EXCEPT ('^c') FROM dwh.`Типы 'x'`").await;
    assert_eq!(others, r"2026-03-05 07:00:00.000000|\N|\N|\N");
    site.pritok.ok(&["verify", "--output", "reports"]).await;
}

#[tokio::test]
async fn every_class_of_1c_arrives_and_an_empty_date_in_a_key_is_null() {
    let Some(clickhouse) = ClickHouse::start().await else { return };
    let site = Site::of(presets::every_class()).await;
    site.pritok.write_config(&clickhouse_output(&clickhouse.client.address, "tables = '*'"));
    site.onec.write_all(presets::every_class_samples());
    for period in ["0001-01-01T00:00:00", "1970-01-01T00:00:00"] {
        site.onec.write("InformationRegister_Prices", Record::new().set("Period", period).set("Price", 1));
    }
    site.once().await;
    let periods = "SELECT Period FROM dwh.InformationRegister_Prices WHERE Price = 1 ORDER BY 1";
    assert_eq!(clickhouse.client.text(periods).await, "1970-01-01 00:00:00.000000\n\\N");
    for table in [
        "ChartOfAccounts_Main",
        "InformationRegister_Prices",
        "AccumulationRegister_Revenue",
        "Constant_CompanyName",
    ] {
        compare_clickhouse(&clickhouse.client, &site.db, table).await.unwrap();
    }
    let verified = site.pritok.ok(&["verify", "--output", "reports", "--json"]).await.json();
    let tables = site.db.text("SELECT count(*) FROM pritok_names WHERE scope = ''").await;
    assert_eq!(verified["objects"].as_array().unwrap().len().to_string(), tables);
}

#[tokio::test]
async fn an_amount_gets_a_wider_type_or_an_error_that_names_it() {
    let Some(clickhouse) = ClickHouse::start().await else { return };
    let site = site_for(&clickhouse).await;
    site.pritok
        .write_mart("Amounts", &format!(r#"SELECT "Description"::numeric AS amount FROM "{PRODUCTS}""#));
    let amounts = async || clickhouse.client.text("SELECT amount, toTypeName(amount) FROM dwh.Amounts").await;
    site.once().await;
    assert_eq!(amounts().await, "1|Nullable(Decimal(38, 10))");
    for (value, named) in [("1.5e-39", "1.5e-39"), ("1e38", "1e38"), ("NaN", "NaN or infinity")] {
        site.put_product(1, value);
        site.once_failing().await.logged(&format!("the value {named} of amount in the row pritok_id = "));
        assert_eq!(amounts().await, "1|Nullable(Decimal(38, 10))");
        compare_clickhouse(&clickhouse.client, &site.db, PRODUCTS).await.unwrap();
    }
    site.put_product(1, "0.00000000001");
    site.once().await;
    assert_eq!(amounts().await, "0.00000000001|Nullable(Decimal(76, 38))");
}

#[tokio::test]
async fn a_dropped_table_and_one_with_many_deleted_rows_are_copied_again() {
    let Some(clickhouse) = ClickHouse::start().await else { return };
    let site = site_for(&clickhouse).await;
    site.once().await;
    clickhouse.client.text("DROP DATABASE dwh").await;
    site.put_product(2, "2");
    site.once().await.logged("again");
    compare_clickhouse(&clickhouse.client, &site.db, PRODUCTS).await.unwrap();

    site.db
        .execute(r#"UPDATE pritok_output_progress SET progress = progress || '{"deleted_rows": 1000000}'"#)
        .await;
    site.onec.delete(presets::PRODUCTS, &Record::object(&onec_sim::guid(2)));
    site.once().await;
    site.put_product(1, "one");
    site.once().await;
    let stored = "SELECT sum(rows) FROM system.parts WHERE database = 'dwh' AND active";
    assert_eq!(clickhouse.client.text(stored).await, "1");
}

#[tokio::test]
async fn tls_needs_a_trusted_certificate() {
    let Some(clickhouse) = ClickHouse::start().await else { return };
    let (site, authority) = (site_for(&clickhouse).await, AUTHORITY.self_signed());
    let url =
        front::tls(&format!("http://{}", clickhouse.client.address), SERVER.signed_by(&authority).server())
            .await;
    site.pritok
        .write_config(&clickhouse_output(front::address(&url), "tables = '*'").replace("http:", "https:"));
    site.once_failing().await.logged("is not trusted").logged("`ca_file`");
    site.pritok.with("PRITOK_CA_FILE", authority.file(&site.pritok).display()).ok(&["--once"]).await;
    compare_clickhouse(&clickhouse.client, &site.db, PRODUCTS).await.unwrap();
}

#[tokio::test]
async fn a_server_that_is_not_clickhouse_takes_no_rows() {
    let site = Site::trade().await;
    site.put_product(1, "1");
    site.pritok.write_config(&clickhouse_output(front::address(site.onec.url()), "tables = '*'"));
    site.once_failing().await.logged("Check that `url` has its HTTP port");
    assert_eq!(site.db.text("SELECT last_run_at FROM handlers_1c").await, "NULL");
}
