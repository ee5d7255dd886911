//! `pritok verify --totals`.

use onec_sim::{Fault, Record, RequestKind, guid};
use pritok_e2e::{Site, until};

use super::books::{self, DOCUMENTS, LEDGER, MOMENTS, SALES, STOCK, entry, post, receipt};

/// The views are off, since the command does not need them.
async fn replicated() -> Site {
    let site = Site::of(books::config()).await;
    books::write_catalogs(&site.onec);
    post(&site.onec, STOCK, 100, [receipt(MOMENTS[0], 1, 5), receipt(MOMENTS[4], 2, 3)]);
    post(&site.onec, SALES, 100, [receipt(MOMENTS[4], 1, 0).set("Сумма", 9)]);
    post(&site.onec, LEDGER, 100, [entry(MOMENTS[0], 5, 1)]);
    site.once().await;
    site
}

#[tokio::test]
async fn equal_registers_cost_one_request_each_and_a_lost_change_is_named() {
    let site = replicated().await;
    site.pritok.ok(&["verify", "--totals"]).await.printed("3 of 3 objects are equal");
    assert_eq!(site.onec.requests_of(RequestKind::VirtualTable).len(), 3);

    for register in [STOCK, SALES] {
        let row = receipt(MOMENTS[4], 2, 4).set("Сумма", "0.01");
        site.onec.write_unregistered(register, Record::record_set(DOCUMENTS[0], &guid(101), [row]));
    }
    // The movements are exactly at this moment.
    site.pritok.ok(&["verify", "--totals", "--at", "01.01.2026"]).await;
    let unread = site.pritok.run(&["verify", "--totals", "--at", "2026-01-01 00:00:01"]).await.exited(3);
    unread.printed("1 of 3 objects are equal").printed("no reader of the exchange is running");

    let daemon = site.pritok.with("PRITOK_VIEWS", true).start(&["--only", "replication"]);
    site.db.wait_for("SELECT count(*) FROM pritok_reference_names WHERE name = 'кофе'", "1").await;
    site.onec.clear_requests();
    let report =
        site.pritok.run(&["verify", "--totals", "РегистрНакопления.Склад", "--json"]).await.exited(3).json();
    let findings = &report["objects"][0]["findings"][0];
    assert_eq!((&findings["standing"], &findings["rows"]), (&"confirmed".into(), &1.into()));
    assert_eq!(
        findings["samples"][0],
        format!("Товар = кофе ({}), Количество is 7 in 1C and 3 here", guid(2))
    );
    assert_eq!(site.onec.requests_of(RequestKind::VirtualTable).len(), 3);
    site.pritok
        .run(&["verify", "--totals", "РегистрНакопления.Склат"])
        .await
        .exited(2)
        .logged("did you mean");
    daemon.stop().await;
}

#[tokio::test]
async fn changes_in_flight_are_no_difference() {
    let site = replicated().await;
    site.onec.clear_requests();
    let daemon = site.replicate();
    until("the exchange is read", || !site.onec.requests_of(RequestKind::Select).is_empty()).await;
    // Before each reply, 1C gets a change that no package has brought yet.
    let mut quantity = 10;
    site.onec.before_page(move |onec, _| {
        quantity += 1;
        post(onec, STOCK, 101, [receipt(MOMENTS[0], 1, quantity)]);
    });
    site.pritok.ok(&["verify", "--totals", STOCK]).await.printed("equal");
    site.onec.fail_always(RequestKind::VirtualTable, Fault::body("<html>Log in</html>"));
    site.pritok.run(&["verify", "--totals", STOCK]).await.exited(1).logged("verifying the totals");
    daemon.stop().await;
}
