//! A first load from SQL Server, beside `psql`'s binary `COPY` of the same rows.

use std::process::Command;
use std::time::Duration;

use pritok_e2e::{Clinic, Usage};

const ROUNDS: usize = 3;
const TABLE: &str = "CREATE TABLE Visits (
    Id int PRIMARY KEY, PatientId bigint, Guid uniqueidentifier, At datetime, Code varchar(10), Name nvarchar(100),
    Amount money, Quantity decimal(18, 3), IsPaid bit, Note nvarchar(200))";

/// Ten to the power of `digits` rows.
fn fill(digits: u32) -> String {
    let id =
        (0..digits).map(|place| format!("d{place}.N * {}", 10u32.pow(place))).collect::<Vec<_>>().join(" + ");
    let sources =
        (0..digits).map(|place| format!("Digits AS d{place}")).collect::<Vec<_>>().join(" CROSS JOIN ");
    format!(
        "CREATE TABLE Digits (N int); CREATE TABLE Numbers (N int); {TABLE}\nGO
INSERT INTO Digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9);
         INSERT INTO Numbers SELECT {id} FROM {sources} ORDER BY {id};
         INSERT INTO Visits
         SELECT N, N * 7 % 50000, '6f1c7c1e-0b5a-4c55-9d0e-3f6a1' + CAST(1000000 + N AS varchar(7)), '2024-03-05T10:00:00.003',
                'A' + CAST(N % 1000 AS varchar(4)), N'Приём врача-терапевта № ' + CAST(N AS nvarchar(7)), N % 9000 * 1.25,
                N % 40 * 0.125, N % 2, CASE WHEN N % 4 = 0 THEN N'Повторный приём через две недели' ELSE NULL END
         FROM Numbers"
    )
}

async fn psql(clinic: &Clinic, command: &str) -> Usage {
    let mut psql = Command::new("psql");
    psql.args(["-qX", "-v", "ON_ERROR_STOP=1", &clinic.db.url, "-c", command]);
    clinic.pritok.with("PATH", std::env::var("PATH").unwrap_or_default()).spawn(&mut psql).measure().await
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// `PRITOK_MEASURE_DIGITS` makes it smaller: 4 is 10,000 rows.
pub async fn first_load() {
    let digits = std::env::var("PRITOK_MEASURE_DIGITS").map_or(6, |digits| digits.parse().expect("a number"));
    let clinic = Clinic::simulated().await;
    clinic.source.execute(&fill(digits)).await;
    clinic.list("Visits", "").await;
    // psql's connection has no TLS either.
    let pritok = clinic.pritok.with("PRITOK_SQLSERVER_URL", format!("{};Encrypt=false", clinic.source.url));
    let load = async || pritok.start(&["table", "sync", "Visits"]).measure().await;

    // This load also has the simulator work out its reply, which it then keeps.
    load().await;
    let folder = tempfile::tempdir().expect("a temporary folder");
    let file = folder.path().join("rows").display().to_string();
    psql(&clinic, &format!(r#"\copy "Visits" TO '{file}' (FORMAT binary)"#)).await;

    let (mut own, mut indexed, mut bare, mut peak_mib) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for _ in 0..ROUNDS {
        for (times, like) in [(&mut indexed, "INCLUDING INDEXES"), (&mut bare, "")] {
            clinic.db.execute(&format!(r#"CREATE TABLE copied (LIKE "Visits" {like}); CHECKPOINT"#)).await;
            times.push(psql(&clinic, &format!(r"\copy copied FROM '{file}' (FORMAT binary)")).await.took);
            clinic.db.execute("DROP TABLE copied").await;
        }
        clinic.db.execute(r#"DROP TABLE "Visits"; CHECKPOINT"#).await;
        let usage = load().await;
        own.push(usage.took);
        peak_mib = peak_mib.max(usage.peak_mib);
    }
    let rows = clinic.db.text(r#"SELECT count(*) FROM "Visits""#).await;
    assert_eq!(rows, 10u64.pow(digits).to_string());
    let (own, indexed, bare) = (median(own), median(indexed), median(bare));
    println!(
        "first load of {rows} rows from SQL Server: {own:.2?}, peak {peak_mib} MiB; psql into the same table {indexed:.2?} \
         (ratio {:.2}), and into one with no key or index {bare:.2?} (ratio {:.2})",
        own.div_duration_f64(indexed),
        own.div_duration_f64(bare),
    );
}
