//! Messages, topics and logins, on the stand-in for Kafka.

use onec_sim::{Record, guid, presets};
use pritok_e2e::Site;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::{Value, json};

use super::broker::{Broker, PASSWORD};
use super::{MOVEMENTS, PRODUCTS, kafka_output};
use crate::network::certificates::{AUTHORITY, SERVER};

const TOPIC: &str = "erp.Catalog_Nomenklatura";

#[tokio::test]
async fn a_row_is_flat_json_in_a_compacted_topic_and_a_deleted_row_is_a_tombstone() {
    let Some(broker) = Broker::start().await else { return };
    let site = Site::trade().await;
    site.pritok.write_config(&kafka_output(
        &broker.relay.url,
        &format!("tables = ['{PRODUCTS}', '{MOVEMENTS}', 'Amounts']"),
    ));
    let amounts =
        "SELECT 12345678901234567890.1234567890123456789 AS r, ARRAY[0.10] AS list, NULL::text AS s";
    site.pritok.write_mart("Amounts", &format!(r#"{amounts} FROM "{PRODUCTS}""#));
    site.put_product(1, "чай");
    site.post_order(10, &[2]);
    site.once().await;
    assert_eq!(broker.compacted_topics(), [&format!("erp.{MOVEMENTS}"), TOPIC, "erp.Amounts"]);
    let only = async |topic: &str| {
        let [(key, Some(value))] = &broker.messages(topic).await[..] else {
            panic!("not one row in {topic}")
        };
        (key.parse::<Value>().unwrap(), value.parse::<Value>().unwrap())
    };
    let (key, row) = only(&format!("erp.{MOVEMENTS}")).await;
    assert_eq!(key, json!({"Recorder": guid(10), "Recorder_Type": presets::ORDER, "LineNumber": 1}));
    assert_eq!((&row["Zakazano"], &row["Period"]), (&json!("2"), &json!(pritok_e2e::DATE)));
    let stamp = site
        .db
        .text(&format!(r#"SELECT (extract(epoch FROM merged_on) * 1e6)::bigint FROM "{MOVEMENTS}""#))
        .await;
    assert!(row["pritok_version"].as_i64() >= Some(stamp.parse().unwrap()));
    let (key, row) = only("erp.Amounts").await;
    let amount = "12345678901234567890.1234567890123456789";
    let expected = json!({"r": amount, "list": ["0.10"], "s": null, "pritok_id": 1, "pritok_version": row["pritok_version"]});
    assert_eq!((key, row), (json!({"pritok_id": 1}), expected));

    site.onec.delete(presets::PRODUCTS, &Record::object(&guid(1)));
    site.once().await;
    assert_eq!(broker.messages(TOPIC).await[1..], [(format!(r#"{{"Ref_Key":"{}"}}"#, guid(1)), None)]);

    site.pritok.ok(&["handler", "rebuild", "events", "--wait"]).await;
    let messages = broker.messages(&format!("erp.{MOVEMENTS}")).await;
    let version =
        |at: usize| messages[at].1.as_ref().unwrap().parse::<Value>().unwrap()["pritok_version"].as_i64();
    assert!(version(0) < version(1), "a reader that skips old versions must take a new copy");
}

#[tokio::test]
async fn a_row_that_is_too_large_is_named_by_its_key_and_is_not_skipped() {
    let Some(broker) = Broker::start().await else { return };
    let (site, named) = (Site::trade().await, format!(r#"the row {{"Ref_Key":"{}"}} has"#, guid(2)));
    let output = kafka_output(&broker.relay.url, "tables = '*'");
    site.pritok.write_config(&output);
    site.put_product(1, "small");
    site.put_product(2, &"я".repeat(600_000));
    site.once_failing().await.logged(&named).logged("message.max.bytes");

    site.pritok.write_config(&(output + "[output.properties]\nmessage.max.bytes = 2000000"));
    broker
        .mock
        .request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE; 20]);
    site.once_failing().await.logged(&named);
    broker.mock.clear_request_errors(RDKafkaApiKey::Produce);
    site.once().await;
    assert_eq!(broker.compacted(TOPIC).await.len(), 2);
}

#[tokio::test]
async fn what_the_broker_has_not_acknowledged_is_sent_again() {
    let Some(broker) = Broker::start().await else { return };
    let site = Site::trade().await;
    // Without the front, no topic can be created by a request.
    site.pritok.write_config(&kafka_output(&broker.mock.bootstrap_servers(), "tables = '*'\ntimeout = 2"));
    site.put_product(1, "first");
    site.once().await.logged("give it cleanup.policy=compact");
    let last_run_at = site.db.text("SELECT last_run_at FROM handlers_1c").await;

    broker.mock.request_errors(
        RDKafkaApiKey::Produce,
        &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS; 200],
    );
    site.put_product(1, "second");
    site.once_failing().await.logged("Kafka did not store");
    assert_eq!(site.db.text("SELECT last_run_at FROM handlers_1c").await, last_run_at);
    broker.mock.clear_request_errors(RDKafkaApiKey::Produce);
    site.once().await;
    assert!(broker.compacted(TOPIC).await.values().all(|row| row.contains("second")));
    assert_eq!(broker.messages(TOPIC).await.len(), 2);
}

#[tokio::test]
async fn properties_give_tls_and_a_login_and_the_password_is_never_shown() {
    let authority = AUTHORITY.self_signed();
    let Some(broker) = Broker::with_tls(Some(SERVER.signed_by(&authority).server())).await else { return };
    let site = Site::trade().await;
    site.put_product(1, "tea");
    let login = "[output.properties]\n'security.protocol' = 'SASL_SSL'\nsasl.mechanism = 'PLAIN'\nsasl.username = 'etl'\nsasl.password = '${PASSWORD}'\n";
    let trust = format!("ssl.ca.location = '{}'", authority.file(&site.pritok).display());
    for (property, password, code, message) in [
        ("", PASSWORD, 1, "certificate verify failed"),
        ("sasl.jaas.config = 'password=${PASSWORD}'", PASSWORD, 1, "cannot start the Kafka client"),
        (&trust, "not-the-secret", 1, "wrong password"),
        (&trust, PASSWORD, 0, "copied"),
    ] {
        site.pritok
            .write_config(&(kafka_output(&broker.relay.url, "tables = '*'\ntimeout = 3") + login + property));
        let pritok = site.pritok.with("PASSWORD", password).with("CDC1C_LOG_LEVEL", "TRACE");
        assert!(!pritok.run(&["--once"]).await.exited(code).logged(message).log.contains(password));
    }
    assert_eq!(broker.compacted(TOPIC).await.len(), 1);
    site.pritok.with("PASSWORD", PASSWORD).ok(&["verify", "--output", "events"]).await;
}

#[tokio::test]
async fn a_topic_that_was_deleted_gets_all_rows_again() {
    let Some(broker) = Broker::start().await else { return };
    let (site, unknown) = (Site::trade().await, RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART);
    site.pritok.write_config(&kafka_output(&broker.relay.url, "tables = '*'\ntimeout = 1"));
    site.put_product(1, "first");
    site.once().await;
    // The mock cannot delete a topic, but it can deny that it has one.
    broker.mock.topic_error(TOPIC, unknown).unwrap();
    site.put_product(2, "second");
    site.once_failing().await.logged("again: the topic erp.Catalog_Nomenklatura does not exist");
    broker.mock.topic_error(TOPIC, RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR).unwrap();
    site.once().await.logged("copied Catalog_Nomenklatura: 2 rows");
}
