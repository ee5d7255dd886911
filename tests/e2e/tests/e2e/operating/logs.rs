//! The log.

use onec_sim::{Fault, RequestKind};
use pritok_e2e::until;
use serde_json::Value;

use super::{MART, site_with_mart};

#[tokio::test]
async fn each_package_and_load_gets_a_line_and_an_idle_daemon_none() {
    let site = site_with_mart().await;
    let (daemon, api) = site.pritok.serve(&[]).await;
    until("three loads", || daemon.log().matches(" loaded ").count() == 3).await;
    daemon.wait_for_log("rebuilt").await;
    site.db
        .wait_for(
            "SELECT count(*) FROM pg_indexes WHERE indexname LIKE 'pritok%' AND tablename ~ '^[A-Z]'",
            "2",
        )
        .await;
    site.db.wait_for("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE '%index%'", "0").await;
    api.wait_for("/handlers/0/status", "up to date").await;
    let settled = daemon.log();

    site.onec.clear_requests();
    until("idle cycles", || site.numbers(RequestKind::Select).len() > 20).await;
    api.get("/metrics").await;
    assert_eq!(daemon.log(), settled);
    site.post_order(1, &[9]);
    site.db.wait_for(&format!(r#"SELECT sum("Zakazano") FROM "{MART}""#), "9").await;
    daemon.wait_for_log("stored package 2").await;
    assert_eq!(daemon.log()[settled.len()..].lines().count(), 1, "{}", daemon.log());
}

#[tokio::test]
async fn in_json_every_line_is_an_object_the_last_error_included() {
    let site = site_with_mart().await;
    site.onec.fail_once(RequestKind::Acknowledge, Fault::status(500));
    let log = site.pritok.run(&["--once", "--log-format", "json"]).await.exited(1).log;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let find = |text| lines.iter().find(|line| line["message"].as_str().unwrap().contains(text)).expect(text);
    let stored = find("stored package 1");
    assert_eq!((&stored["level"], &stored["spans"][0]["plan"]), (&"INFO".into(), &"ДляODATA".into()));
    assert!(chrono::DateTime::parse_from_rfc3339(stored["timestamp"].as_str().unwrap()).is_ok());
    assert_eq!(find("acknowledging package 1")["level"], "ERROR");
}
