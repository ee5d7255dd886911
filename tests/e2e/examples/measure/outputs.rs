//! A first copy into ClickHouse against a pipe from `psql`, and the delay of a small change.

use std::process::Command;
use std::time::{Duration, Instant};

use pritok_e2e::{ClickHouse, ClickHouseClient, Site, postgres_program};

use crate::handlers::{REGISTER, with_tables};
use crate::median;

const TABLE: &str = "AccumulationRegister_ZakazyKlientov";
const RUNS: usize = 5;
const CHANGES: u64 = 50;

pub async fn clickhouse() {
    let clickhouse = ClickHouse::start().await.expect("chDB");
    let client = &clickhouse.client;
    for rows in [200_000, 2_000_000] {
        let site = with_tables().await;
        let fill = format!(
            r#"INSERT INTO {REGISTER} ("Recorder", "Recorder_Type", "LineNumber", "Period", "Active", "RecordType", "Nomenklatura_Key",
                                       "Zakazano", is_deleted_or_empty, merged_on, inserted_on, exchange_message_no)
               SELECT md5((n / 5)::text)::uuid, 'Document_ЗаказКлиента', n % 5, timestamp '2023-01-01' + n * interval '45 s', true,
                      'Receipt', md5('p' || n % 20000)::uuid, n % 1000 * 0.25, false, stamp, stamp, 0
               FROM generate_series(2, {rows}) n, LATERAL (SELECT timestamptz '2020-01-01' + n / 5000 * interval '1 s') s (stamp)"#
        );
        site.db.execute(&fill).await;
        site.db.execute("VACUUM ANALYZE").await;
        site.db.execute("CHECKPOINT").await;
        let (user, password, address) = (ClickHouseClient::USER, ClickHouseClient::PASSWORD, &client.address);
        site.pritok.write_config(&format!(
            "[[output]]\nname = 'reports'\nkind = 'clickhouse'\nurl = 'http://{user}:{password}@{address}'\ndatabase = 'dwh'\ntables = '{TABLE}'"
        ));
        let (mut ours, mut piped, mut peak_mib) = (Vec::new(), Vec::new(), 0);
        for _ in 0..RUNS {
            client.text("DROP DATABASE IF EXISTS dwh SYNC").await;
            site.db.execute("DELETE FROM handlers_1c").await;
            let usage = site.pritok.start(&["--once", "--only", "handlers"]).measure().await;
            assert_eq!(client.text(&format!("SELECT count() FROM dwh.{TABLE}")).await, rows.to_string());
            ours.push(usage.took.as_secs_f64());
            peak_mib = peak_mib.max(usage.peak_mib);
            piped.push(pipe(&site, client, rows).await);
        }
        let (ours, piped) = (median(ours), median(piped));
        println!(
            "{rows} rows: Pritok {ours:.2} s and {peak_mib} MiB, the pipe {piped:.2} s, ratio {:.2}",
            ours / piped
        );
        small_changes(&site, client).await;
        let verified = site.pritok.start(&["verify", "--output", "reports"]).measure().await;
        println!("  verified in {:.1?} and {} MiB", verified.took, verified.peak_mib);
    }
}

/// Into a table with the same columns and engine.
async fn pipe(site: &Site, client: &ClickHouseClient, rows: u64) -> f64 {
    let stored =
        client.text("SELECT name FROM system.tables WHERE database = 'dwh' AND engine != 'View'").await;
    client.text(&format!("CREATE TABLE dwh.piped AS dwh.{stored}")).await;
    let columns = client
        .text(&format!("SELECT name FROM system.columns WHERE database = 'dwh' AND table = '{TABLE}'"))
        .await;
    let insert = format!("INSERT INTO dwh.piped ({}) FORMAT TabSeparated", columns.replace('\n', ","));
    let script = r#"set -o pipefail; "$1" -X "$2" -c "$3" | curl -fsS -u "$4" -X POST -T - -H Expect: "$5""#;
    let url = format!("http://{}/?query={}", client.address, insert.replace(' ', "+"));
    let (login, started) =
        (format!("{}:{}", ClickHouseClient::USER, ClickHouseClient::PASSWORD), Instant::now());
    let mut bash = Command::new("bash");
    bash.args(["-c", script, "pipe"]).arg(postgres_program("psql"));
    assert!(
        bash.args([&site.db.url, &format!("COPY {REGISTER} TO STDOUT"), &login, &url])
            .status()
            .unwrap()
            .success()
    );
    let seconds = started.elapsed().as_secs_f64();
    assert_eq!(client.text("SELECT count() FROM dwh.piped").await, rows.to_string());
    client.text("DROP TABLE dwh.piped SYNC").await;
    seconds
}

/// From the change in 1C, which is polled every 50 ms, until a query of the view shows it.
async fn small_changes(site: &Site, client: &ClickHouseClient) {
    let daemon = site.pritok.start(&["--only", "replication,handlers"]);
    daemon.wait_for_log("started from").await;
    let query = format!("SELECT Zakazano FROM dwh.{TABLE} WHERE Recorder = '{}'", onec_sim::guid(1));
    let mut millis = Vec::new();
    for quantity in 2..CHANGES + 2 {
        let started = Instant::now();
        site.post_order(1, &[quantity]);
        while client.text(&query).await != quantity.to_string() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        millis.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    let most = millis.iter().copied().fold(0.0, f64::max);
    println!("  {CHANGES} small changes: median {:.0} ms, most {most:.0} ms", median(millis));
    daemon.stop().await;
}
