//! The status page, in headless Chromium. Screenshots go to `target/tmp`.

use std::path::Path;

use onec_sim::{ErrorBody, Fault, RequestKind};
use pritok_e2e::{Api, Browser, TOKEN};

use super::{MART, site_with_mart, spoil_a_product};

const MARKUP: &str = r#"<img src=x onerror="document.title='run'">"#;

pub async fn save(browser: &Browser, name: &str) {
    browser
        .save_screenshot(1280, &Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("page-{name}.png")))
        .await;
}

#[tokio::test]
async fn it_shows_a_working_site_and_its_buttons_give_orders() {
    let Some(browser) = Browser::start().await else { return };
    let site = site_with_mart().await;
    let (daemon, api) = site.pritok.serve(&[]).await;
    browser.open(&api.url).await;
    browser.wait_for_text("#sources", "Fresh").await;
    browser.wait_for_text("#objects", "Catalog_Nomenklatura").await;
    browser.wait_for_text("#handlers", "Up to date").await;
    browser.wait_for_text("h1", "All is well").await;
    browser.wait_for_text(".legend", "Changes 6").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('#chart g').length").await, 60);
    browser.click("[data-span='24h']").await;
    browser.wait_for_text("[aria-pressed=true]", "24 h").await;

    browser.click("[data-action=disable]").await;
    browser.type_into("#token", "неверный\n").await;
    browser.wait_for_text("dialog", "That token is wrong").await;
    browser.type_into("#token", &format!("{TOKEN}\n")).await;
    browser.wait_for_text("#handlers", "Disabled").await;
    browser.click("[data-action=rebuild]").await;
    browser.click("#cancel").await;
    assert_eq!(site.db.text("SELECT enabled, full_rebuild_is_required FROM handlers_1c").await, "f|f");
    browser.click("[data-action=rebuild]").await;
    browser.wait_for_text("dialog", &format!("Rebuild {MART}?")).await;
    browser.click("#confirm").await;
    site.db.wait_for("SELECT full_rebuild_is_required FROM handlers_1c", "t").await;
    browser.click("[data-action=enable]").await;
    site.db.wait_for("SELECT enabled, full_rebuild_is_required FROM handlers_1c", "t|f").await;

    let loads = |object| {
        format!(
            "SELECT count(finished_at) FROM replicator_1c_log WHERE type = 'full' AND object = '{object}'"
        )
    };
    browser.click("[data-name='Catalog_Номенклатура']:enabled").await;
    browser.click("#confirm").await;
    site.db.wait_for(&loads("Catalog_Номенклатура"), "2").await;
    browser.type_into("#filter", "Catalog_Контрагенты\n").await;
    browser.click("#confirm").await;
    site.db.wait_for(&loads("Catalog_Контрагенты"), "1").await;

    let elsewhere = "performance.getEntriesByType('resource').filter(one => !one.name.startsWith(location.origin + '/api/')).length";
    assert_eq!(browser.evaluate(elsewhere).await, 0);
    daemon.stop().await;
    browser.wait_for_text("#verdict", "Pritok does not answer").await;
    assert_eq!(browser.errors().await, [0; 0]);
}

#[tokio::test]
async fn it_explains_trouble_in_both_languages_and_keeps_names_and_errors_as_text() {
    let Some(browser) = Browser::start().await else { return };
    let site = site_with_mart().await;
    spoil_a_product(&site, "&lt;img src=x&gt;");
    site.onec.fail_always(RequestKind::Select, Fault::error(500, ErrorBody::ODataJson(-1), MARKUP));
    site.once().await;
    let name = format!("{MARKUP}/a?b#c");
    site.db.execute(&format!(
        "INSERT INTO handlers_1c (name, last_error, rebuild_cursor) VALUES ($${name}$$, $$Ошибка {MARKUP}$$, $$2026-03 {MARKUP}$$);
         INSERT INTO metadata_objects_1c (object_full_name, full_load_is_required) VALUES ($$Catalog_{MARKUP}$$, true);
         UPDATE pritok_nodes SET caught_up_at = now() - interval '47 minutes'"
    ))
    .await;
    let (_daemon, api) = site.pritok.serve(&["--only", "replication,handlers"]).await;
    browser.open(&format!("{}/#token={TOKEN}", api.url)).await;
    for (selector, text) in [
        ("h1", "The warehouse is not keeping up"),
        ("#verdict", "The changes wait in 1C"),
        (".problem.failing pre", MARKUP),
        ("#sources", "47 min ago"),
        ("#objects", MARKUP),
        ("#handlers", &format!("done up to 2026-03 {MARKUP}")),
        ("#handlers", &format!("Ошибка {MARKUP}")),
        ("#quarantine", "<img src=x>"),
    ] {
        browser.wait_for_text(selector, text).await;
    }
    assert_eq!(browser.evaluate("[document.images.length, location.hash].join()").await, "0,");
    browser.click("[data-name^='<img'][data-action=disable]").await;
    site.db.wait_for("SELECT name FROM handlers_1c WHERE NOT enabled", &name).await;

    browser.click("#language").await;
    browser.wait_for_text("#verdict", "Обмен ДляODATA завершается ошибкой").await;
    browser.wait_for_text("#objects", "Регистр накопления").await;
    save(&browser, "trouble").await;
    browser.resize(390, 800).await;
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth").await, 390);
    assert_eq!(browser.errors().await, [0; 0]);
}

#[tokio::test]
async fn beyond_loopback_it_asks_for_the_token_before_it_shows_anything() {
    let Some(browser) = Browser::start().await else { return };
    let site = site_with_mart().await;
    let daemon = site.pritok.with("PRITOK_API_TOKEN", TOKEN).start(&["--listen", "0.0.0.0:0"]);
    browser.open(&Api::of(&daemon).await.url).await;
    browser.wait_for_text("h1", "A token is needed").await;
    browser.click("#unlock").await;
    browser.type_into("#token", &format!("{TOKEN}\n")).await;
    browser.wait_for_text("#sources", "ДляODATA").await;
    assert_eq!(browser.errors().await, [0; 0]);
}
