//! Connection strings, TLS, and connections that fail.

use std::time::Duration;

use pritok_e2e::{Pritok, SqlServer, TestDatabase, eventually};
use tds_sim::{Options, PASSWORD, Simulator, Tls};
use tokio::net::UdpSocket;

use super::*;

async fn clinic_with(tls: Tls) -> Clinic {
    let db = TestDatabase::create().await;
    let clinic = Clinic::between(SqlServer::simulated(tls).await, &db, &Pritok::new(&db)).await;
    clinic.plain(T).await;
    clinic.put(T, 1, "Анна").await;
    clinic
}

/// The program with these options in place of `TrustServerCertificate=true`.
fn with_options(clinic: &Clinic, options: &str) -> Pritok {
    clinic
        .pritok
        .with("PRITOK_SQLSERVER_URL", clinic.source.url.replace("TrustServerCertificate=true", options))
}

#[tokio::test]
async fn a_certificate_is_checked_unless_the_string_says_otherwise() {
    let clinic = clinic_with(Tls::Offered).await;
    with_options(&clinic, "").run(&["--once"]).await.exited(1).logged("PRITOK_SQLSERVER_CA_FILE");
    let file = clinic.pritok.config_dir().join("ca.pem");
    std::fs::write(&file, clinic.source.simulator().certificate()).unwrap();
    let trusting = |options| with_options(&clinic, options).with("PRITOK_SQLSERVER_CA_FILE", file.display());
    trusting("").run(&["--once"]).await.exited(1).logged("not valid for name");
    trusting("HostNameInCertificate=localhost").ok(&["--once"]).await;
    with_options(&clinic, "Encrypt=false").ok(&["--once"]).await;
    catches_up(&clinic, 3).await;
}

#[tokio::test]
async fn a_server_without_tls_is_used_only_when_that_is_asked_for() {
    let clinic = clinic_with(Tls::Absent).await;
    clinic.once_failing().await.logged("offers no encryption");
    with_options(&clinic, "Encrypt=DANGER_PLAINTEXT").ok(&["--once"]).await;
    clinic.assert_mirrored(T).await;
}

#[tokio::test]
async fn strict_encryption_begins_with_the_first_byte() {
    let clinic = clinic_with(Tls::Strict).await;
    with_options(&clinic, "Encrypt=Strict;TrustServerCertificate=true").ok(&["--once"]).await;
    clinic.assert_mirrored(T).await;
}

#[tokio::test]
async fn a_sqlalchemy_url_works_and_a_redirection_is_followed() {
    let clinic = clinic_with(Tls::Offered).await;
    let gateway =
        Simulator::start(Options { redirect: Some(clinic.source.simulator().port()), ..Options::default() });
    let url = format!(
        "mssql+pyodbc://etl:{}@127.0.0.1:{}/{}?driver=ODBC+Driver+18+for+SQL+Server&TrustServerCertificate=yes",
        PASSWORD.replace(';', "%3B"),
        gateway.port(),
        clinic.source.database
    );
    clinic.pritok.with("PRITOK_SQLSERVER_URL", url).ok(&["--once"]).await;
    clinic.assert_mirrored(T).await;
}

#[tokio::test]
async fn a_named_instance_is_looked_up_in_the_browser() {
    let clinic = clinic_with(Tls::Offered).await;
    let port = clinic.source.simulator().port();
    // The protocol fixes the port, which another run of the tests may have for a moment.
    let bind = async || UdpSocket::bind("127.0.0.1:1434").await.map_err(|error| error.to_string());
    let browser = eventually(bind).await;
    let url = clinic.source.url.replace(&format!(",{port}"), "\\CLINIC");
    let cycle = clinic.pritok.with("PRITOK_SQLSERVER_URL", url).start(&["--once"]);
    let mut request = [0; 64];
    let asked = tokio::time::timeout(Duration::from_secs(90), browser.recv_from(&mut request));
    let (size, client) = asked.await.unwrap().unwrap();
    assert!(request[..size].starts_with(b"\x04CLINIC"));
    let answer =
        format!("ServerName;MIS;InstanceName;CLINIC;IsClustered;No;Version;16.0.1000.6;tcp;{port};;");
    browser.send_to(&[&[5, answer.len() as u8, 0], answer.as_bytes()].concat(), client).await.unwrap();
    cycle.finish().await.exited(0);
    clinic.assert_mirrored(T).await;
}

#[tokio::test]
async fn a_refused_login_is_explained_and_its_password_is_shown_nowhere() {
    let clinic = clinic_with(Tls::Offered).await;
    let pritok = clinic.pritok.with("CDC1C_LOG_LEVEL", "TRACE");
    let failed = pritok
        .with("PRITOK_SQLSERVER_URL", clinic.source.url.replace(PASSWORD, "hunter2"))
        .run(&["--once"])
        .await;
    let failed = failed.exited(1).logged("Login failed for user 'etl'").logged("Check the login");
    assert!(!(failed.log + &clinic.state(T, "error").await).contains("hunter2"));
    assert!(!pritok.ok(&["--once"]).await.log.contains(PASSWORD));
}

#[tokio::test]
async fn a_server_that_falls_silent_is_given_up_after_the_timeout() {
    let clinic = clinic_with(Tls::Offered).await;
    clinic.source.simulator().pause_at("FROM [Patients] AS b");
    let failed = clinic.pritok.with("PRITOK_SQLSERVER_TIMEOUT", 0.5).run(&["--once"]).await;
    failed.exited(1).logged("raise PRITOK_SQLSERVER_TIMEOUT");
    catches_up(&clinic, 1).await;
}

#[tokio::test]
async fn a_reply_that_is_cut_between_packets_is_never_taken_for_the_whole_table() {
    let clinic = clinic_with(Tls::Offered).await;
    let rows: Vec<_> = (2..1000).map(|id| format!("({id}, N'{}')", "я".repeat(90))).collect();
    clinic.source.execute(&format!("INSERT INTO Patients VALUES {}", rows.join(", "))).await;
    for options in ["TrustServerCertificate=true", "Encrypt=false"] {
        clinic.source.simulator().fail_once("FROM [Patients] AS b", tds_sim::Fault::Cut);
        with_options(&clinic, options).run(&["--once"]).await.exited(1).logged("Check that SQL Server is up");
    }
    catches_up(&clinic, 1).await;
}

#[tokio::test]
async fn two_sources_keep_their_lists_and_tables_apart() {
    let (clinic, other) = (clinic_with(Tls::Offered).await, clinic_with(Tls::Offered).await);
    other.put(T, 1, "elsewhere").await;
    clinic.pritok.write_config(
        "[[sqlserver]]\nsqlserver_url = '${LAB}'\ndb_schema = 'lab'\nsqlserver_state_schema = 'lab'
         [[sqlserver.table]]\nsource_table = 'Patients'",
    );
    clinic.pritok.with("LAB", &other.source.url).ok(&["--once"]).await;
    let names = r#"SELECT one."Name", other."Name", status FROM "Patients" one, lab."Patients" other, lab.migration_state"#;
    assert_eq!(clinic.db.text(names).await, "Анна|elsewhere|success");
}
