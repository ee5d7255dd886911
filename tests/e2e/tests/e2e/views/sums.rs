//! Balances, turnovers and slices against the simulator's own arithmetic.

use fastrand::Rng;
use onec_sim::{EMPTY_GUID, VirtualRow};
use pritok_e2e::{Site, seeds};
use serde_json::Value;

use super::books::{self, BUDGET, LEDGER, MOMENTS, PRICES, Postings, RATES, SALES, STOCK};
use super::with_views;

const ENDINGS: [(&str, &str); 8] = [
    ("OpeningBalance", "НачальныйОстаток"),
    ("ClosingBalance", "КонечныйОстаток"),
    ("Balance", "Остаток"),
    ("Turnover", "Оборот"),
    ("Receipt", "Приход"),
    ("Expense", "Расход"),
    ("Dr", "Дт"),
    ("Cr", "Кт"),
];

/// A row of 1C under the names of our columns, without its empty values.
fn translate(row: &VirtualRow) -> VirtualRow {
    let column = |(name, value): (&String, &String)| {
        let name =
            name.replace("ExtDimension", "Субконто").replace("Account", "Счет").replace("Period", "Период");
        let name = ENDINGS.iter().fold(name, |name, (english, russian)| name.replace(english, russian));
        let name = if value.len() == EMPTY_GUID.len() {
            format!("{}_Ссылка", name.trim_end_matches("_Key"))
        } else {
            name
        };
        let is_compared = !name.is_ascii() && !name.ends_with("_Type") && !name.starts_with("Recorder");
        (is_compared && !value.is_empty() && value != EMPTY_GUID).then(|| (name, value.clone()))
    };
    row.iter().filter_map(column).collect()
}

/// Without the columns that only describe a reference.
fn stored(row: &str) -> VirtualRow {
    let row: serde_json::Map<String, Value> = serde_json::from_str(row).unwrap();
    let is_compared = |name: &String| {
        let is_standard = ["ВидСубконто", "Регистратор", "НомерСтроки", "Активность"]
            .iter()
            .any(|start| name.starts_with(start));
        !is_standard && !name.ends_with("_Тип") && !row.contains_key(&format!("{name}_Ссылка"))
    };
    row.iter()
        .filter(|(name, _)| is_compared(name))
        .map(|(name, value)| (name.clone(), value.as_str().unwrap().to_owned()))
        .collect()
}

pub async fn assert_same(
    site: &Site,
    register: &str,
    function: &str,
    moments: &[(&str, &str)],
    from: &str,
) -> usize {
    let as_text = "CASE jsonb_typeof(value) WHEN 'number' THEN trim_scale(value::numeric)::text ELSE value #>> '{}' END";
    let query = format!(
        "SELECT (SELECT jsonb_object_agg(key, {as_text}) FROM jsonb_each(jsonb_strip_nulls(to_jsonb(t)))) FROM {from} t"
    );
    let mut ours: Vec<_> = site.db.rows(&query).await.iter().map(|row| stored(row)).collect();
    let mut theirs: Vec<_> =
        site.onec.virtual_table(register, function, moments).iter().map(translate).collect();
    ours.sort();
    theirs.sort();
    assert_eq!(ours, theirs, "{from}");
    ours.len()
}

/// Returns how many rows it has compared.
async fn compare_all(site: &Site, postings: &mut Postings) -> usize {
    let mut rows = 0;
    for register in [STOCK, SALES, LEDGER, BUDGET, PRICES, RATES] {
        let name = register.split_once('_').unwrap().1;
        let mut pair = [postings.moment(), postings.moment()];
        pair.sort();
        let [start, end] = pair;
        let (at, between) = ([("Period", end)], [("StartPeriod", start), ("EndPeriod", end)]);
        let mut same = async |function, moments: &[(&str, &str)], from: String| {
            rows += assert_same(site, register, function, moments, &from).await
        };
        if [PRICES, RATES].contains(&register) {
            same("SliceLast", &at, format!("СрезПоследних.{name}('{end}')")).await;
            same("SliceLast", &[], format!("СрезПоследних.{name}")).await;
            continue;
        }
        same("Turnovers", &between, format!("Обороты.{name}('{start}', '{end}')")).await;
        same("Turnovers", &between[1..], format!("Обороты.{name}(NULL, '{end}')")).await;
        same("Turnovers", &between[..1], format!("Обороты.{name}('{start}')")).await;
        if register != SALES {
            same("Balance", &at, format!("Остатки.{name}('{end}')")).await;
            same("Balance", &[], format!("Остатки.{name}")).await;
            same("Balance", &[], format!("Остатки.{name}()")).await;
            same("BalanceAndTurnovers", &between, format!("ОстаткиИОбороты.{name}('{start}', '{end}')"))
                .await;
        }
    }
    rows
}

#[tokio::test]
async fn balances_turnovers_and_slices_equal_those_of_1c_with_and_without_monthly_totals() {
    for seed in seeds(1) {
        let (site, mut postings) = (with_views(books::config()).await, Postings(Rng::with_seed(seed)));
        let plain = site.pritok.with("PRITOK_EXT_DIMENSIONS", "РегистрБухгалтерии.*");
        let with_totals = plain.with("PRITOK_TOTALS", "*");
        let without_views = plain.with("PRITOK_VIEWS", false);
        books::write_catalogs(&site.onec);
        (0..25).for_each(|_| postings.post(&site.onec));
        plain.ok(&["--once"]).await;
        let mut rows = compare_all(&site, &mut postings).await;
        for round in 0..6 {
            (0..postings.0.u8(1..5)).for_each(|_| postings.post(&site.onec));
            // Every other cycle leaves the totals behind the movements, which must not change a result.
            if round % 2 == 0 { &with_totals } else { &without_views }.ok(&["--once"]).await;
            rows += compare_all(&site, &mut postings).await;
        }
        assert!(rows > 1000, "{rows}");
        assert_eq!(site.db.text("SELECT count(*) FROM pritok_monthly_totals").await, "4");
        with_totals.ok(&["verify", "--totals"]).await;
    }
}

#[tokio::test]
async fn monthly_totals_are_read_in_place_of_old_movements_and_only_changed_months_are_summed_again() {
    let mut site = with_views(books::config()).await;
    site.pritok = site.pritok.with("PRITOK_TOTALS", "РегистрНакопления.Склад");
    for (document, moment) in (100..).zip([MOMENTS[0], MOMENTS[2], MOMENTS[6]]) {
        books::post(&site.onec, STOCK, document, [books::receipt(moment, 1, 1)]);
    }
    site.once().await;
    let totals = site.db.text("SELECT name FROM pritok_monthly_totals").await;
    let versions = format!("SELECT month::date, xmin FROM {totals} WHERE NOT is_balance ORDER BY 1");
    let before = site.db.rows(&versions).await;
    books::post(&site.onec, STOCK, 101, [books::receipt(MOMENTS[2], 1, 5)]);
    site.once().await;
    let is_same =
        Vec::from_iter(site.db.rows(&versions).await.iter().zip(&before).map(|(now, before)| now == before));
    assert_eq!(is_same, [true, false, true]);

    // An edit that leaves no stamp shows which rows are read.
    let balance = "SELECT КоличествоОстаток FROM Остатки.Склад('2026-02-01') UNION SELECT КоличествоОстаток FROM Остатки.Склад";
    site.db
        .execute(
            r#"UPDATE "AccumulationRegister_Sklad" SET "Kolichestvo" = 100 WHERE "Period" < '2025-12-01'"#,
        )
        .await;
    assert_eq!(site.db.text(balance).await, "7");
    site.pritok
        .run(&["verify", "--totals"])
        .await
        .exited(3)
        .printed(&format!("run TRUNCATE \"public\".\"{totals}\""));
    site.db.execute(&format!("TRUNCATE {totals}")).await;
    assert_eq!(site.db.text(balance).await, "106");
    site.db.execute(r#"TRUNCATE "AccumulationRegister_Sklad""#).await;
    assert_eq!(site.db.text(balance).await, "");
    site.pritok.ok(&["--once", "--loads"]).await;
    assert_eq!(site.db.text(balance).await, "7");

    site.pritok.without(&["PRITOK_TOTALS"]).ok(&["--once"]).await;
    assert_eq!(site.db.text(balance).await, "7");
    assert_eq!(
        site.db.text("SELECT count(*) FROM pg_class WHERE relname ~ '^pritok_monthly_[0-9a-f]{12}'").await,
        "0"
    );
}
