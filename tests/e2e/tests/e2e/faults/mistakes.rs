//! What people do to a warehouse, mixed with the faults of machines. Here Pritok may load whatever it wants, but it
//! must never say that all is well while a figure is wrong.

use std::process::Command;

use chrono::{DateTime, Utc};
use clap::ValueEnum;
use fastrand::Rng;
use onec_sim::presets::COUNTERPARTIES;
use onec_sim::{Kind, Record, guid};
use pritok_e2e::{eventually, postgres_program, seeds};

use super::system::{Loads, PATIENTS, System};
use super::{Business, Mishap, count_from, inflict, pause};
use crate::outputs::Receivers;

const PRODUCTS: &str = r#""Catalog_Nomenklatura""#;
const REGISTER: &str = r#""AccumulationRegister_ZakazyKlientov""#;
const LINES: &str = r#""Document_ZakazKlienta_Tovary""#;
const MART_TABLES: [&str; 3] =
    [r#""ZakazyKlientov""#, r#""ZakazyKlientovGrouped""#, r#""pritok_rows_Sales""#];
const FIELD: &str = "Цвет";

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Mistake {
    Truncate,
    DropColumn,
    DropTable,
    TruncateMart,
    DropMart,
    DamageSqlServerTable,
    NewNode,
    OlderDump,
    FieldReturns,
    CronOnly,
    IdleReader,
    UncommittedUpdate,
}

#[derive(Debug, Clone, Copy)]
enum Event {
    Fault(Mishap),
    Mistake(Mistake),
}

async fn make(mistake: Mistake, number: usize, system: &mut System, random: &mut Rng) {
    let table = [PRODUCTS, REGISTER, LINES][random.usize(..3)];
    let (mart, sleep) = (MART_TABLES[random.usize(..3)], format!("SELECT pg_sleep({})", random.f32() / 2.0));
    let statement = match mistake {
        Mistake::Truncate => format!("TRUNCATE {table}"),
        Mistake::DropColumn if random.bool() => format!(r#"ALTER TABLE {PRODUCTS} DROP "Artikul" CASCADE"#),
        Mistake::DropColumn => format!(r#"ALTER TABLE {REGISTER} DROP "Zakazano" CASCADE"#),
        Mistake::DropTable => format!("DROP TABLE {table} CASCADE"),
        Mistake::TruncateMart => format!("TRUNCATE {mart}"),
        Mistake::DropMart => format!("DROP TABLE {mart} CASCADE"),
        Mistake::DamageSqlServerTable => {
            [r#"TRUNCATE "Patients""#, r#"ALTER TABLE "Patients" DROP "Name""#, r#"DROP TABLE "Patients""#]
                [random.usize(..3)]
            .to_owned()
        }
        Mistake::IdleReader => format!("SELECT count(*) FROM {table}; {sleep}"),
        Mistake::UncommittedUpdate => format!("UPDATE handlers_1c SET enabled = true; {sleep}"),
        Mistake::NewNode => return move_to_new_node(system, number).await,
        Mistake::OlderDump => return restore_older_dump(system, number).await,
        Mistake::FieldReturns => return remove_and_return_field(system, number).await,
        Mistake::CronOnly => return run_from_cron(system).await,
    };
    // The table may be missing since an earlier mistake.
    let db = &system.site.db;
    eventually(async || db.try_rows(&statement).await.map_err(|error| format!("{statement}: {error}"))).await;
}

async fn move_to_new_node(system: &mut System, number: usize) {
    system.kill_daemons().await;
    system.site.post_order(2, &[1 + number as u64]);
    let new = system.site.onec.add_node(&system.node.plan(), &format!("N{number}"));
    let old = std::mem::replace(&mut system.node, new);
    system.site.pritok = system.site.pritok.with("CDC1C_QUEUE_GUID", system.node.guid());
    system.start_daemons();
    system.site.pritok.ok(&["nodes", "retire", &old.guid()]).await;
    let known = format!("SELECT count(*) FROM pritok_nodes WHERE node = '{}'", system.node.guid());
    system.site.db.wait_for(&known, "1").await;
}

async fn restore_older_dump(system: &mut System, number: usize) {
    let (site, dump) = (&system.site, system.site.pritok.config_dir().join("dump.sql"));
    // It fails if a table is renamed or dropped meanwhile.
    eventually(async || {
        let mut pg_dump = Command::new(postgres_program("pg_dump"));
        let dumped = site.pritok.spawn(pg_dump.args([&site.db.url, "-f"]).arg(&dump)).finish().await;
        if dumped.code == Some(0) { Ok(()) } else { Err(dumped.log) }
    })
    .await;
    site.post_order(3, &[1 + number as u64]);
    system.wait_until_delivered().await;

    system.kill_daemons().await;
    let site = &system.site;
    site.db.execute("DROP SCHEMA public, replicator CASCADE; CREATE SCHEMA public").await;
    let mut psql = Command::new(postgres_program("psql"));
    psql.args(["-Xq1", "-v", "ON_ERROR_STOP=1", &site.db.url, "-f"]).arg(&dump);
    site.pritok.spawn(&mut psql).finish().await.exited(0);
    system.start_daemons();
}

/// Only a load can bring the value that the field has after its return.
async fn remove_and_return_field(system: &System, number: usize) {
    let onec = &system.site.onec;
    let counterparty = |key| Record::object(&guid(key)).set("Description", number);
    onec.alter(COUNTERPARTIES, |catalog| catalog.without(FIELD));
    onec.write(COUNTERPARTIES, counterparty(1));
    system.wait_until_delivered().await;
    onec.alter(COUNTERPARTIES, |catalog| catalog.field(FIELD, Kind::String));
    onec.write_unregistered(COUNTERPARTIES, counterparty(2).set(FIELD, number));
    onec.write(COUNTERPARTIES, counterparty(1).set(FIELD, number));
    system.wait_until_delivered().await;
}

async fn run_from_cron(system: &mut System) {
    system.kill_daemons().await;
    system.order_load().await;
    let cron = system.site.pritok.with("CDC1C_MODE", "once");
    // It fails if a fault of a reply is still waiting.
    cron.run(&["run", "--once"]).await;
    cron.run(&["status", "--check"]).await.exited(1).printed("No process is running the queued loads");
    system.start_daemons();
}

/// Waits for the first `status --check` that passes after both sources have been read.
async fn wait_until_all_is_well(system: &System) {
    let at_rest_since = Utc::now();
    let is_later = |time: &serde_json::Value| {
        time.as_str().is_some_and(|time| time.parse::<DateTime<Utc>>().unwrap() > at_rest_since)
    };
    eventually(async || {
        let checked = system.site.pritok.run(&["status", "--check", "--json"]).await;
        let status = checked.stdout.parse::<serde_json::Value>().map_err(|_| checked.log.clone())?;
        let is_read = is_later(&status["sources"][0]["caught_up_at"])
            && is_later(&status["tables"][0]["last_success_at"]);
        if checked.code == Some(0) && is_read { Ok(()) } else { Err(status["problems"].to_string()) }
    })
    .await;
}

/// It does not wait for anything.
async fn assert_right(system: &System) {
    // The marts first, as they are the last to catch up.
    system.assert_marts_and_outputs().await;
    system.site.assert_mirrored().await;
    system.clinic.assert_mirrored(PATIENTS).await;
}

/// `pritok wait` ends the usual delay of a change. Whatever differs after the next mistake is its result.
async fn check_at_rest(system: &mut System, number: usize, random: &mut Rng) {
    let _standstill = system.standstill.clone().lock_owned().await;
    system.site.pritok.ok(&["wait", "--timeout", "80"]).await;
    assert_right(system).await;
    let mistake = *random.choice(Mistake::value_variants()).unwrap();
    println!("at rest: {mistake:?}");
    make(mistake, number, system, random).await;
    wait_until_all_is_well(system).await;
    assert_right(system).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn all_is_well_only_when_the_figures_are_right() {
    let faults = Mishap::value_variants().iter().copied().map(Event::Fault);
    let events: Vec<_> =
        faults.chain(Mistake::value_variants().iter().copied().map(Event::Mistake)).collect();
    // A check at rest takes far longer than a fault.
    let check_every = count_from("PRITOK_TEST_CHECK_EVERY", 5);
    for seed in seeds(1) {
        let (mut random, mut deck, mut checks) = (Rng::with_seed(seed), events.clone(), 0);
        let Some(outputs) = Receivers::start().await else { return };
        let (mut system, company) = System::start(seed, Loads::Automatic, outputs).await;
        system.site.onec.alter(COUNTERPARTIES, |catalog| catalog.field(FIELD, Kind::String));
        system.site.post_order(1, &[1, 2]);
        system.site.post_order(4, &[3]);
        system.site.pritok.ok(&["wait", "--timeout", "80"]).await;
        let _business = Business::start(company, &system, random.fork());

        let count = count_from("PRITOK_TEST_FAULTS", deck.len());
        for number in 0..count {
            if number % deck.len() == 0 {
                random.shuffle(&mut deck);
            }
            let event = deck[number % deck.len()];
            println!("fault {number}: {event:?}");
            match event {
                Event::Fault(mishap) => inflict(mishap, number, &mut system, &mut random).await,
                Event::Mistake(mistake) => make(mistake, number, &mut system, &mut random).await,
            }
            pause(&mut random, 100).await;
            if random.usize(..check_every) == 0 || number + 1 == count {
                check_at_rest(&mut system, count + number, &mut random).await;
                checks += 1;
            }
        }
        println!("the status was true after {count} faults, and after {checks} more at rest");
    }
}
