//! Reading a million changed rows through a plugin, against `psql` reading them.

use std::process::Command;
use std::time::Instant;

use pritok_e2e::{Site, built_plugin, postgres_program};

use crate::handlers::{REGISTER, with_tables};
use crate::median;

const TABLE: &str = "AccumulationRegister_ZakazyKlientov";
const RUNS: usize = 5;

/// A whole `pritok --once` that reads every row, with the probe's action. Gives its seconds and its peak memory.
async fn run(site: &Site, action: &str) -> (f64, u64) {
    site.pritok.write_config(&format!(
        "[[handler]]\nplugin = 'probe'\nsettings = {{ on = ['{TABLE}'], handle = [{action}] }}"
    ));
    site.db.execute("UPDATE handlers_1c SET last_run_at = '2019-01-01'").await;
    let usage = site.pritok.start(&["--once", "--only", "handlers"]).measure().await;
    (usage.took.as_secs_f64(), usage.peak_mib)
}

pub async fn measure() {
    // A page of a full load has one stamp, and so has a whole table from SQL Server.
    for (rows, per_stamp) in [(100_000, 5000), (1_000_000, 5000), (1_000_000, 1_000_000)] {
        let site = with_tables().await;
        let fill = format!(
            r#"TRUNCATE {REGISTER};
               INSERT INTO {REGISTER} ("Recorder", "Recorder_Type", "LineNumber", "Period", "RecordType", "Active",
                                       "Nomenklatura_Key", "Zakazano", "Summa", is_deleted_or_empty, exchange_message_no, merged_on, inserted_on)
               SELECT md5((n / 5)::text)::uuid, 'Document_ЗаказКлиента', n % 5, timestamp '2023-01-01' + n * interval '45 s',
                      'Receipt', true, md5('p' || n % 20000)::uuid, n % 100, n * 0.01, false, 0, stamp, stamp
               FROM generate_series(0, {rows} - 1) n,
                    LATERAL (SELECT timestamptz '2020-01-01' + n / {per_stamp} * interval '1.000001 s' AS stamp) s"#
        );
        site.db.execute(&fill).await;
        site.db.execute("VACUUM ANALYZE").await;
        site.pritok.drop_plugin(&built_plugin("probe"));
        run(&site, "").await;

        let (mut ours, mut theirs, mut peak_mib) = (Vec::new(), Vec::new(), 0);
        for _ in 0..RUNS {
            let query = format!("SELECT * FROM {REGISTER} WHERE merged_on > '2019-01-01'");
            let mut psql = Command::new(postgres_program("psql"));
            let started = Instant::now();
            assert!(
                psql.args(["-XAt", "-o", "/dev/null", "-c", &query, &site.db.url])
                    .status()
                    .is_ok_and(|psql| psql.success())
            );
            theirs.push(started.elapsed().as_secs_f64());
            let (seconds, peak) =
                run(&site, &format!("{{ count = {{ table = '{TABLE}', expected = {rows} }} }}")).await;
            ours.push(seconds);
            peak_mib = peak_mib.max(peak);
        }
        let (ours, theirs) = (median(ours), median(theirs));
        let in_calls = run(&site, &format!("{{ skip = {{ table = '{TABLE}', size = 1000 }} }}")).await.0;
        println!(
            "{rows} rows, {per_stamp} to a stamp: plugin {ours:.2} s in {peak_mib} MiB, psql {theirs:.2} s, {:.1} times; \
             with a checkpoint after each 1,000 rows {in_calls:.1} s",
            ours / theirs
        );
    }
}
