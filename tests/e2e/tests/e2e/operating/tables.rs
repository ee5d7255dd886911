//! Tables from SQL Server in the status, the API, the page, `doctor` and `migrate`.

use pritok_e2e::{Browser, Clinic, Site, TOKEN, built_plugin};

use super::doctor::failing;
use super::status::wait_for_problems;
use super::{everything, page, site_with_mart};
use crate::handlers::probe::probe;

#[tokio::test]
async fn force_full_over_the_api_brings_what_the_journal_missed() {
    let clinic = Clinic::new().await;
    clinic.journaled("Patients").await;
    clinic.put("Patients", 1, "Анна").await;
    let (_daemon, api) = clinic.pritok.serve(&[]).await;
    api.wait_for("/tables/0/status", "success").await;
    clinic.unlogged("Patients", "UPDATE Patients SET Name = N'Вера'").await;
    assert_eq!(api.with_token(None).post("tables/Patients/force-full").await.0, 401);
    assert_eq!(api.post("tables/Patients/force-full").await.0, 202);
    clinic.wait_until_mirrored("Patients").await;
    assert_eq!(api.metric("pritok_rows_total", &["sqlserver:replicator"]).await, 2.0);
    assert!((0.0..600.0).contains(&api.metric("pritok_table_age_seconds", &["Patients"]).await));

    let (code, said) = api.post("tables/Patient/force-full").await;
    assert!(code == 404 && said.contains("did you mean Patients?"), "{said}");
    clinic.configure("Patients", "enabled = false").await;
    let (code, said) = api.post("tables/Patients/force-full").await;
    assert!(code == 409 && said.contains("disabled"), "{said}");
}

#[tokio::test]
async fn the_status_tells_of_tables_that_fail_are_not_copied_or_are_behind() {
    let clinic = Clinic::new().await;
    clinic.plain("Wards").await;
    clinic.plain("Doctors").await;
    clinic.configure("Doctors", "cron = '0 3 1 1 *'").await;
    clinic.list("Absent", "").await;
    let (daemon, api) = clinic.pritok.serve(&[]).await;
    let status = wait_for_problems(&clinic.pritok, &["failing table_failing"]).await;
    assert_eq!(status["problems"][0]["subject"], "Absent");
    assert_eq!(api.metric("pritok_table_failing", &[]).await, 1.0);
    clinic
        .db
        .wait_for("SELECT failures > 0 FROM pritok_jobs WHERE (kind, name) = ('table', 'Absent')", "t")
        .await;
    clinic.configure("Absent", "enabled = false").await;
    clinic.db.wait_for("SELECT count(last_success_at) FROM replicator.migration_state", "2").await;
    wait_for_problems(&clinic.pritok, &[]).await;

    daemon.stop().await;
    let status = wait_for_problems(&clinic.pritok, &["warning table_unread"]).await;
    assert_eq!(status["problems"][0]["subject"], "Doctors, Wards");
    clinic
        .db
        .execute("UPDATE replicator.migration_state SET last_success_at = now() - interval '20 minutes'")
        .await;
    let status =
        wait_for_problems(&clinic.pritok.with("CDC1C_MODE", "once"), &["failing table_unread"]).await;
    assert_eq!(status["problems"][0]["subject"], "Wards");
    clinic.pritok.ok(&["status"]).await.printed("20 min ago").printed("disabled");
}

#[tokio::test]
async fn the_page_shows_tables_beside_1c_and_reloads_one() {
    let Some(browser) = Browser::start().await else { return };
    let site = site_with_mart().await;
    let clinic = Clinic::beside(&site.db, &site.pritok).await;
    clinic.journaled("Patients").await;
    clinic.plain("Wards").await;
    clinic.put("Patients", 1, "Анна").await;
    let (_daemon, api) = clinic.pritok.serve(&[]).await;
    browser.open(&format!("{}/#token={TOKEN}", api.url)).await;
    browser.wait_for_text("#tables tbody tr:first-child", "Fresh").await;
    browser.wait_for_text("#sources", "SQL Server").await;
    clinic.unlogged("Patients", "UPDATE Patients SET Name = N'Вера'").await;
    browser.click("[data-name=Patients]").await;
    browser.click("#confirm").await;
    clinic.wait_until_mirrored("Patients").await;
    browser.wait_for_text("#tables", "whole each time").await;
    page::save(&browser, "tables").await;
    assert_eq!(browser.errors().await, [0; 0]);
}

#[tokio::test]
async fn doctor_checks_the_login_and_each_table_and_changes_nothing() {
    let site = Site::trade().await;
    let clinic = Clinic::beside(&site.db, &site.pritok).await;
    clinic.journaled("Patients").await;
    clinic.pritok.drop_plugin(&built_plugin("probe"));
    clinic.pritok.write_config(&probe("Reader", "", "on = ['Patients']"));
    let before = everything(&site).await;
    clinic
        .pritok
        .ok(&["doctor"])
        .await
        .printed("Patients can be copied")
        .printed("pritok table sync Patients");
    clinic.pritok.ok(&["doctor", "--only", "sqlserver"]).await.printed("Patients can be copied");
    assert_eq!(everything(&site).await, before);

    clinic.list("Absent", "").await;
    failing(&clinic.pritok, &["Absent cannot be copied", "Patients can be copied"]).await;
    let wrong_login = format!("{};Password=hunter2", clinic.source.url);
    failing(&clinic.pritok.with("PRITOK_SQLSERVER_URL", wrong_login), &["Login failed"]).await;
}

#[tokio::test]
async fn migrate_makes_the_list_of_tables_and_a_dry_run_does_not() {
    let site = Site::trade().await;
    let pritok = site.pritok.with("PRITOK_SQLSERVER_URL", "mssql://etl:secret@sql.invalid/clinic");
    let exists = "SELECT to_regclass('replicator.migration_tables') IS NOT NULL";
    pritok.ok(&["migrate", "--dry-run"]).await.printed("replicator.migration_tables");
    assert_eq!(site.db.text(exists).await, "f");
    pritok.ok(&["migrate"]).await;
    assert_eq!(site.db.text(exists).await, "t");
    pritok.ok(&["migrate", "--dry-run"]).await.printed("is up to date");
}
