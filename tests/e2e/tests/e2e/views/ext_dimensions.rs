//! Reading sub-conto.

use fastrand::Rng;
use onec_sim::{Fault, Gate, Record, RecorderFilter, RequestKind, VirtualPaging, guid};
use pritok_e2e::Site;

use super::books::{self, DOCUMENTS, LEDGER, MOMENTS, OF_ITEMS, Postings, entry, post};
use super::sums::assert_same;
use super::with_views;

const SHOWN: &str =
    "SELECT Сумма, ВидСубконтоДт1, СубконтоДт1, СубконтоДт2 FROM РегистрБухгалтерии.Хозрасчетный ORDER BY 1";

async fn ledger() -> Site {
    let mut site = with_views(books::config()).await;
    site.pritok = site.pritok.with("PRITOK_EXT_DIMENSIONS", "РегистрБухгалтерии.Хозрасчетный");
    books::write_catalogs(&site.onec);
    site
}

async fn assert_complete(site: &Site) {
    assert!(assert_same(site, LEDGER, "Turnovers", &[], "Обороты.Хозрасчетный()").await > 0);
}

#[tokio::test]
async fn a_posting_that_changes_only_its_sub_conto_is_followed() {
    let site = ledger().await;
    let shown_after = async |rows: Vec<Record>| {
        post(&site.onec, LEDGER, 100, rows);
        site.once().await;
        site.db.text(SHOWN).await
    };
    let with_article =
        |entry: Record| entry.ext_dimension("Dr2", &guid(22), "StandardODATA.Статьи", "Аренда");
    assert_eq!(shown_after(vec![entry(MOMENTS[0], 5, 1)]).await, "5|Номенклатура|чай|NULL");
    assert_eq!(shown_after(vec![with_article(entry(MOMENTS[0], 5, 2))]).await, "5|Номенклатура|кофе|Аренда");
    let swapped = entry(MOMENTS[0], 5, 2)
        .ext_dimension("Dr1", &guid(22), "Edm.String", "Связь")
        .ext_dimension("Dr2", &guid(21), OF_ITEMS, &guid(3));
    assert_eq!(shown_after(vec![swapped]).await, "5|Статьи|Связь|сахар");
    assert_eq!(shown_after(Vec::new()).await, "");
    let table = r#""AccountingRegister_Khozraschetnyj_ExtDimensions""#;
    assert_eq!(
        site.db
            .text(&format!("SELECT count(*), count(*) FILTER (WHERE is_deleted_or_empty) FROM {table}"))
            .await,
        "2|2"
    );

    shown_after(vec![entry(MOMENTS[0], 6, 1)]).await;
    for damage in [format!("TRUNCATE {table}"), format!("DROP TABLE {table} CASCADE")] {
        site.db.execute(&damage).await;
        site.once().await;
        assert_eq!(site.db.text(SHOWN).await, "6|Номенклатура|чай|NULL", "{damage}");
    }
    site.pritok.without(&["PRITOK_EXT_DIMENSIONS"]).ok(&["--once"]).await;
    assert_eq!(site.db.text(SHOWN).await, "6|NULL|NULL|NULL");
}

#[tokio::test]
async fn all_are_read_without_paging_whatever_1c_does_with_pages_filters_and_large_replies() {
    for (paging, filter) in [
        (VirtualPaging::Refused, RecorderFilter::Fails),
        (VirtualPaging::LosesRows, RecorderFilter::Works),
        (VirtualPaging::LosesRows, RecorderFilter::FindsNothing),
    ] {
        let (site, mut postings) = (ledger().await, Postings(Rng::with_seed(1)));
        site.onec.tune(|it| {
            (it.virtual_paging, it.recorder_filter, it.max_virtual_rows) = (paging, filter, Some(8))
        });
        (0..20).for_each(|_| postings.post(&site.onec));
        // One document that is too large by itself.
        let entries = (0..15).map(|line| {
            entry("2026-05-31T23:59:59", line, 1).set("AccountDr_Key", guid([41, 60, 80][line as usize % 3]))
        });
        post(&site.onec, LEDGER, 300, entries);
        // The rows are there before the setting is.
        site.pritok.without(&["PRITOK_EXT_DIMENSIONS"]).ok(&["--once"]).await;
        site.once().await;
        assert_complete(&site).await;
        for request in site.onec.requests_of(RequestKind::VirtualTable) {
            assert!(
                !["$skip", "$top", "Top="].iter().any(|option| request.target.contains(option)),
                "{}",
                request.target
            );
        }
    }
}

#[tokio::test]
async fn a_full_load_is_covered_with_few_requests() {
    let site = ledger().await;
    for document in 0..300 {
        let moment = format!("2026-{:02}-{:02}T10:00:00", 1 + document / 28, 1 + document % 28);
        site.onec.write_unregistered(
            LEDGER,
            Record::record_set(
                DOCUMENTS[0],
                &guid(1000 + document),
                [entry(&moment, document, 1 + document % 3)],
            ),
        );
    }
    site.once().await;
    site.pritok.ok(&["full-load", LEDGER]).await;
    assert_complete(&site).await;
    assert_eq!(site.onec.requests_of(RequestKind::VirtualTable).len(), 1);

    site.onec.write_unregistered(
        LEDGER,
        Record::record_set(DOCUMENTS[0], &guid(1001), [entry("2026-01-02T10:00:00", 1, 3)]),
    );
    site.pritok.ok(&["full-load", LEDGER]).await;
    assert_complete(&site).await;
}

#[tokio::test]
async fn a_slow_read_holds_up_no_package_shows_no_old_sub_conto_and_survives_a_kill() {
    let site = ledger().await;
    post(&site.onec, LEDGER, 100, [entry(MOMENTS[0], 5, 1)]);
    let daemon = site.pritok.start(&[]);
    site.db.wait_for(SHOWN, "5|Номенклатура|чай|NULL").await;
    let gate = Gate::new();
    site.onec.fail_once(RequestKind::VirtualTable, Fault::HoldBefore(gate.clone()));
    post(&site.onec, LEDGER, 100, [entry(MOMENTS[0], 6, 2)]);
    gate.reached().await;
    post(&site.onec, LEDGER, 101, [entry(MOMENTS[0], 7, 3)]);
    site.wait_until_drained().await;
    assert_eq!(site.db.text(SHOWN).await, "6|NULL|NULL|NULL\n7|NULL|NULL|NULL");
    site.pritok.run(&["wait", "--timeout", "2"]).await.exited(1).logged("Not all sub-conto");
    daemon.signal("KILL");
    daemon.finish().await;
    gate.release();

    // 1C has posted one document again, and its package has not come yet.
    let changed = Record::record_set(DOCUMENTS[0], &guid(100), [entry(MOMENTS[0], 8, 1)]);
    site.onec.write_unregistered(LEDGER, changed.clone());
    let daemon = site.pritok.start(&[]);
    site.db.wait_for(SHOWN, "6|NULL|NULL|NULL\n7|Номенклатура|сахар|NULL").await;
    site.onec.write(LEDGER, changed);
    site.pritok.ok(&["wait"]).await;
    assert_eq!(site.db.text(SHOWN).await, "7|Номенклатура|сахар|NULL\n8|Номенклатура|чай|NULL");
    daemon.stop().await;
}

#[tokio::test]
async fn a_recorder_whose_reply_cannot_be_read_holds_up_no_other() {
    let site = ledger().await;
    let unreadable =
        entry(MOMENTS[0], 5, 1).ext_dimension("Dr2", &guid(22), "StandardODATA.Статьи", &"я".repeat(600_000));
    post(&site.onec, LEDGER, 100, [unreadable]);
    post(&site.onec, LEDGER, 101, [entry(MOMENTS[4], 7, 2)]);
    let daemon = site.replicate();
    site.db.wait_for("SELECT СубконтоДт1 FROM РегистрБухгалтерии.Хозрасчетный WHERE Сумма = 7", "кофе").await;
    daemon.stop().await.logged(&guid(100));
}

#[tokio::test]
async fn an_account_that_is_marked_for_deletion_has_the_same_balances() {
    let site = ledger().await;
    let row =
        |article| entry(MOMENTS[0], 5, 1).ext_dimension("Cr2", &guid(22), "StandardODATA.Статьи", article);
    let row = |article| row(article).ext_dimension("Cr1", &guid(21), OF_ITEMS, &guid(1));
    post(&site.onec, LEDGER, 100, [row("Аренда"), row("Связь")]);
    site.onec.edit("ChartOfAccounts_Хозрасчетный", &guid(60), |account| {
        account.set("DeletionMark", true)
    });
    site.once().await;
    assert_eq!(
        site.db.text("SELECT Субконто2, СуммаОстаток FROM Остатки.Хозрасчетный WHERE Счет = '60'").await,
        "NULL|-10"
    );
}
