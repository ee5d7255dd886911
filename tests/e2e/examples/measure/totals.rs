//! A balance from monthly totals, against the sum of the movements.

use std::time::Instant;

use pritok_e2e::Site;

use crate::handlers::{REGISTER, with_tables};
use crate::median;

const MOVEMENTS: u64 = 5_000_000;
const PRODUCTS: u64 = 2000;
const RUNS: usize = 5;
/// The movements cover 2021 to 2025. The middle of a month is the worst case for totals.
const MOMENTS: [&str; 6] =
    ["2021-01-31 23:00", "2021-07-15", "2023-07-01", "2023-07-16", "2025-12-31 12:00", "2026-06-01"];

/// The median milliseconds of a query, and its result.
async fn timed(site: &Site, query: &str) -> (f64, String) {
    let (mut millis, mut result) = (Vec::new(), String::new());
    for _ in 0..RUNS {
        let started = Instant::now();
        result = site.db.text(query).await;
        millis.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    (median(millis), result)
}

pub async fn measure() {
    let mut site = with_tables().await;
    let fill = format!(
        r#"DELETE FROM {REGISTER};
           INSERT INTO {REGISTER} ("Recorder", "Recorder_Type", "LineNumber", "Period", "Active", "RecordType",
                                   "Nomenklatura_Key", "Zakazano", is_deleted_or_empty, merged_on)
           SELECT md5((n / 5)::text)::uuid, 'Document_ЗаказКлиента', n % 5,
                  timestamp '2021-01-01' + n / 5 * 5.0 / {MOVEMENTS} * interval '1826 days', true,
                  CASE WHEN n % 7 < 3 THEN 'Expense' ELSE 'Receipt' END,
                  md5('p' || n % {PRODUCTS})::uuid, 1 + n % 11, false, '2020-01-01'
           FROM generate_series(1, {MOVEMENTS}) n"#
    );
    site.db.execute(&fill).await;
    site.db.execute("VACUUM ANALYZE").await;
    site.pritok = site.pritok.with("PRITOK_VIEWS", true).with("PRITOK_TOTALS", "AccumulationRegister_*");
    let started = Instant::now();
    let daemon = site.pritok.start(&[]);
    let built = "SELECT count(*) FROM pritok_monthly_totals";
    while site.db.text(built).await == "0" {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    site.pritok.ok(&["wait"]).await;
    println!("{MOVEMENTS} movements: totals built in {:.1} s", started.elapsed().as_secs_f64());
    site.db.execute("VACUUM ANALYZE").await;

    let digest = "md5(string_agg(product || '=' || trim_scale(amount), ',' ORDER BY product))";
    for moment in MOMENTS {
        let totals = format!(
            "SELECT {digest} FROM (SELECT Номенклатура_Ссылка, sum(ЗаказаноОстаток)
                                   FROM Остатки.ЗаказыКлиентов('{moment}') GROUP BY 1) b (product, amount)
             WHERE amount <> 0"
        );
        let movements = format!(
            r#"SELECT {digest} FROM (SELECT "Nomenklatura_Key", sum(CASE "RecordType" WHEN 'Expense' THEN -"Zakazano" ELSE "Zakazano" END)
                                     FROM {REGISTER} WHERE "Active" AND NOT is_deleted_or_empty AND "Period" < '{moment}'
                                     GROUP BY 1) b (product, amount)
               WHERE amount <> 0"#
        );
        let ((fast, ours), (slow, summed)) = (timed(&site, &totals).await, timed(&site, &movements).await);
        assert_eq!(ours, summed);
        println!(
            "  at {moment}: {fast:.1} ms from totals, {slow:.0} ms by summing, {:.1} times",
            slow / fast
        );
    }
    daemon.stop().await;
}
