//! Marts over the views are incremental.

use fastrand::Rng;
use onec_sim::{Record, guid};
use pritok_e2e::seeds;

use super::books::{self, DOCUMENTS, ITEMS, Postings};
use super::with_views;
use crate::marts::assert_equal;

const MARTS: [(&str, &str); 7] = [
    (
        "Stock",
        "SELECT Товар, Партия, sum(Количество) AS total FROM РегистрНакопления.Склад WHERE ВидДвижения = 'Приход' GROUP BY 1, 2",
    ),
    ("Lines", "SELECT Период, Сумма FROM РегистрБухгалтерии.Хозрасчетный"),
    ("Documents", "SELECT Номер, ПометкаУдаления FROM Документ.Операция"),
    ("Balances", "SELECT Товар, Партия, trim_scale(КоличествоОстаток) AS total FROM Остатки.Склад"),
    (
        "Accounts",
        "SELECT Счет, Субконто1, Субконто2, trim_scale(СуммаОстатокДт) AS total FROM Остатки.Хозрасчетный",
    ),
    ("Prices", "SELECT Товар, Цена, Регистратор FROM СрезПоследних.Цены"),
    ("Rates", "SELECT Товар, Курс FROM СрезПоследних.Курсы"),
];

#[tokio::test]
async fn marts_over_views_balances_and_slices_follow_every_change_by_increments() {
    for seed in seeds(1) {
        let (mut site, mut postings) = (with_views(books::config()).await, Postings(Rng::with_seed(seed)));
        site.pritok = site.pritok.with("PRITOK_EXT_DIMENSIONS", "*").with("PRITOK_TOTALS", "*");
        MARTS.iter().for_each(|(name, query)| site.pritok.write_mart(name, query));
        // They wait for their views.
        site.once().await;
        books::write_catalogs(&site.onec);
        (0..15).for_each(|_| postings.post(&site.onec));
        let document = Record::object(&guid(200)).set("Number", "marked");
        for round in 0..4 {
            match round {
                0 => site.onec.write(DOCUMENTS[0], document.clone()),
                1 => site.onec.write(DOCUMENTS[0], document.clone().set("DeletionMark", true)),
                2 => site.onec.edit(ITEMS, &guid(1), |item| item.set("Description", "мате")),
                _ => site.onec.delete(DOCUMENTS[0], &document),
            }
            (0..if round < 2 { 3 } else { 0 }).for_each(|_| postings.post(&site.onec));
            let log = site.once().await.log;
            assert!(round == 0 || !log.contains("rebuilding") && !log.contains("building it again"), "{log}");
            for (name, query) in MARTS {
                assert_equal(&site, name, query).await;
            }
        }
        assert_eq!(
            site.db
                .rows("SELECT name, whole_because FROM pritok_marts WHERE whole_because IS NOT NULL")
                .await,
            [""; 0]
        );
        let reads = site.db.text("SELECT update_on FROM handlers_1c WHERE name = 'Lines'").await;
        assert_eq!(reads, "{AccountingRegister_Khozraschetnyj}");
        assert!(!site.pritok.ok(&["mart", "explain", "Stock"]).await.stdout.contains("without a test"));
    }
}
