//! Pages of the manual, followed step by step against a site.

use std::collections::BTreeSet;
use std::fs;

use pritok_e2e::manual::{Page, code_blocks};
use pritok_e2e::{Site, built_plugin, project_root};

use super::manual::{arguments, commands, tokens};
use super::{everything, site_with_mart};
use crate::handlers::commands::shell;

#[tokio::test]
async fn the_monitoring_page_lists_the_real_metrics_and_its_commands_work() {
    let (site, folder) = (site_with_mart().await, tempfile::tempdir().unwrap());
    let (_daemon, api) = site.pritok.serve(&[]).await;
    api.wait_for("/handlers/0/status", "up to date").await;
    api.wait_for("/level", "ok").await;
    let script = code_blocks("monitoring.md", "sh").concat().replace("http://127.0.0.1:8080", &api.url);
    let output = shell(
        &site,
        folder.path(),
        &format!("export no_proxy='*' PRITOK_API_TOKEN={}\n{script}", pritok_e2e::TOKEN),
    )
    .await;
    assert!(output.contains(r#""action":"rebuild""#), "{output}");

    let (served, page) = (api.get("/metrics").await.1, Page::named("monitoring.md").text);
    let metrics =
        |text| tokens(text, '_').filter(|word| word.starts_with("pritok_")).collect::<BTreeSet<_>>();
    assert_eq!(metrics(&page), metrics(&served));
}

#[tokio::test]
async fn the_grants_for_operations_are_enough_and_let_an_analyst_read() {
    let site = Site::trade().await;
    let suffix = uuid::Uuid::new_v4().simple();
    let grants = code_blocks("operations.md", "sql").remove(0);
    site.db
        .execute(
            &grants.replace("etl", &format!("etl_{suffix}")).replace("analyst", &format!("analyst_{suffix}")),
        )
        .await;
    let url = format!("postgresql://etl_{suffix}:change-me@{}", site.db.url.split_once('@').unwrap().1);
    site.put_product(1, "Чайник");
    site.pritok.with("CDC1C_DB_URL", url).with("CDC1C_DB_SCHEMA", "erp").ok(&["--once"]).await;
    let reading =
        format!(r#"SET LOCAL ROLE analyst_{suffix}; SELECT "Description" FROM erp."Catalog_Nomenklatura""#);
    assert_eq!(site.db.text(&reading).await, "Чайник");
}

#[tokio::test]
async fn the_readmes_steps_on_ones_own_base_give_a_first_table_and_the_starter_config_a_mart() {
    for readme in ["../README.md", "../README.ru.md"] {
        let site = crate::handlers::cached(Site::trade().await);
        site.onec.tune(|behaviour| behaviour.credentials = Some(("odata".into(), "secret".into())));
        site.put_product(1, "Чайник");
        let steps = code_blocks(readme, "sh").pop().unwrap();
        let steps = steps
            .replace("http://server/base", site.onec.url())
            .replace("postgresql://etl:secret@localhost/warehouse", &site.db.url);
        let (mut pritok, mut node) = (site.pritok.without(&["CDC1C_QUEUE_GUID"]), String::new());
        let mut steps = commands(&steps);
        steps.retain(|words| !words.is_empty());
        assert_eq!(arguments(&steps.pop().unwrap()).unwrap(), ["--listen", "8080"]);
        for words in steps {
            for (name, value) in words.iter().filter_map(|word| word.split_once('=')) {
                pritok = pritok.with(name, if name == "CDC1C_QUEUE_GUID" { &node } else { value });
            }
            if let Some(arguments) = arguments(&words) {
                node = pritok.ok(&arguments).await.stdout.trim().rsplit('=').next().unwrap().to_owned();
            }
        }
        assert_eq!(site.product_names().await, ["Чайник"]);

        let starter = fs::read_to_string(project_root().join("deploy/starter/pritok.toml")).unwrap();
        pritok.write_config(&starter[starter.find("# [[schedule]]").unwrap()..].replace("\n# ", "\n")[2..]);
        pritok.drop_plugin(&built_plugin("sql_mart"));
        let before = everything(&site).await;
        pritok.ok(&["doctor"]).await.printed("Products");
        assert_eq!(everything(&site).await, before);
        site.put_product(1, "Самовар");
        let _daemon = pritok.serve(&[]).await;
        site.db.wait_for(r#"SELECT "Description" FROM "Products""#, "Самовар").await;
    }
}
