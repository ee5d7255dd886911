//! The whole system under faults, while both sources keep changing. `PRITOK_TEST_FAULTS` says how many.

mod disk;
mod mistakes;
mod system;

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use onec_sim::presets::{Company, ORDER};
use onec_sim::{Fault, Gate, Kind, RequestKind};
use pritok_e2e::{Clinic, Site, built_plugin, seeds, until};
use system::{LEASE_SECONDS, Loads, PATIENTS, System};
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinHandle;

use crate::handlers::has_plugin;
use crate::outputs::Receivers;

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Mishap {
    Kill,
    Freeze,
    Terminate,
    PostgresRestart,
    DatabaseCut,
    OnecCut,
    SqlServerCut,
    CutOffReply,
    StalledReply,
    LostAcknowledgement,
    FullSpool,
    SchemaChange,
    PluginSwap,
    ReceiversDown,
    ReceiversSlow,
    ReceiversKilledInBatch,
    KillBeforeOutputsCommit,
}

/// The length of a fault or the pace of the business, and not a wait for anything.
async fn pause(random: &mut Rng, most_millis: u64) {
    tokio::time::sleep(Duration::from_millis(random.u64(..most_millis))).await;
}

/// Only recent rows are edited, since a later change would cover for a lost one.
async fn keep_changing(
    mut company: Company,
    clinic: Arc<Clinic>,
    standstill: Arc<Mutex<()>>,
    mut random: Rng,
    mut stop: oneshot::Receiver<()>,
) {
    for newest in (5..).take_while(|_| stop.try_recv() == Err(oneshot::error::TryRecvError::Empty)) {
        let working = standstill.lock().await;
        company.step();
        match (random.u8(..4), random.u32(newest - 5..=newest)) {
            (0, id) => clinic.remove(PATIENTS, id).await,
            (_, id) => clinic.put(PATIENTS, id, &format!("Пациент {}", random.u16(..))).await,
        }
        drop(working);
        pause(&mut random, 200).await;
    }
}

/// The sources change as long as it is kept.
struct Business(oneshot::Sender<()>, JoinHandle<()>);

impl Business {
    fn start(company: Company, system: &System, random: Rng) -> Self {
        let (running, stop) = oneshot::channel();
        let (clinic, standstill) = (system.clinic.clone(), system.standstill.clone());
        Self(running, tokio::spawn(keep_changing(company, clinic, standstill, random, stop)))
    }

    async fn stop(self) {
        drop(self.0);
        self.1.await.unwrap();
    }
}

fn count_from(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |count| count.parse().unwrap())
}

/// A package that takes every way into the tables: half of its orders are new, and half of the rest are changed.
fn post_many_orders(system: &System, round: u64) {
    for number in 1000 + 300 * round..1600 + 300 * round {
        system.site.post_order(number, &[1, 2, 3, 1 + number % 2 * round]);
    }
}

/// So that the outputs have rows to send, also while the business stands still.
async fn while_orders_arrive<T>(site: &Site, number: usize, wait: impl Future<Output = T>) {
    let post = async {
        for quantity in 1.. {
            site.post_order(900 + number as u64 % 100, &[quantity; 20]);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! { () = post => {}, _ = wait => {} }
}

async fn inflict(mishap: Mishap, number: usize, system: &mut System, random: &mut Rng) {
    let (onec, victim) = (&system.site.onec, random.usize(..2));
    let request = [RequestKind::Select, RequestKind::Select, RequestKind::Page][random.usize(..3)];
    let relays = [&system.outputs.to_clickhouse, &system.outputs.broker.relay];
    match mishap {
        Mishap::Kill => {
            system.daemons[victim].signal("KILL");
            system.daemons[victim] = system.site.pritok.start(&[]);
        }
        Mishap::Freeze => {
            system.daemons[victim].signal("STOP");
            pause(random, LEASE_SECONDS * 2000).await;
            system.daemons[victim].signal("CONT");
        }
        Mishap::Terminate => {
            // Before its first line it has no handler for the signal yet.
            system.daemons[victim].wait_for_log("\n").await;
            std::mem::replace(&mut system.daemons[victim], system.site.pritok.start(&[])).stop().await;
        }
        Mishap::PostgresRestart => system.postgres.restart(random.bool()).await,
        Mishap::DatabaseCut => {
            system.relay.set_open(false);
            pause(random, 300).await;
            system.relay.set_open(true);
        }
        Mishap::OnecCut => {
            onec.stop().await;
            pause(random, 300).await;
            onec.resume().await;
        }
        Mishap::SqlServerCut => system.clinic.source.cut_connections().await,
        Mishap::CutOffReply => {
            system.spoil_reply(request, Fault::CutOff { content_length: random.bool() }).await
        }
        Mishap::StalledReply => system.spoil_reply(request, Fault::HoldMidBody(Gate::new())).await,
        Mishap::LostAcknowledgement => {
            onec.fail_once(
                RequestKind::Acknowledge,
                if random.bool() { Fault::ResetAfter } else { Fault::ResetBefore },
            );
        }
        Mishap::FullSpool => {
            let _ballast = system.spool.fill();
            pause(random, 600).await;
        }
        Mishap::SchemaChange => {
            // It orders a rebuild, which would cover for a window that a mart has missed.
            let _standstill = system.standstill.lock().await;
            if system.loads == Loads::OfCounterparties {
                system.assert_caught_up().await;
            }
            onec.alter(ORDER, |order| order.field(&format!("Поле{number}"), Kind::String));
            // One package has both the new field and a value in it.
            system.site.post_order(1, &[1]);
            onec.edit(ORDER, &onec_sim::guid(1), |order| order.set(&format!("Поле{number}"), number));
        }
        Mishap::PluginSwap => {
            // An empty custom section with a name makes it another file.
            let plugin =
                [fs::read(built_plugin("zakazy_klientov")).unwrap(), vec![0, 2, 1, b'a' + random.u8(..2)]]
                    .concat();
            let path = system.site.pritok.config_dir().join("plugins/zakazy_klientov.wasm");
            fs::write(&path, &plugin[..plugin.len() / 2]).unwrap();
            pause(random, 800).await;
            fs::write(&path, plugin).unwrap();
        }
        Mishap::ReceiversDown => {
            relays.iter().for_each(|relay| relay.set_open(false));
            pause(random, 1000).await;
            relays.iter().for_each(|relay| relay.set_open(true));
        }
        Mishap::ReceiversSlow => {
            // Sometimes for longer than Pritok waits, so that a batch arrives after it was given up.
            relays.iter().for_each(|relay| relay.set_delay(random.u64(200..4000)));
            pause(random, 4000).await;
            relays.iter().for_each(|relay| relay.set_delay(0));
        }
        Mishap::ReceiversKilledInBatch => {
            let [to_clickhouse, to_kafka] = relays;
            let cuts =
                async { tokio::join!(to_clickhouse.cut_large_request(), to_kafka.cut_large_request()) };
            while_orders_arrive(&system.site, number, cuts).await;
            system.outputs.clickhouse.kill_and_start().await;
        }
        Mishap::KillBeforeOutputsCommit => {
            let lock = "LOCK TABLE pritok_output_progress IN SHARE MODE";
            system.site.db.wait_for("SELECT 1", "1").await;
            let _lock = system.site.db.hold(lock).await;
            let waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'pritok_output_progress'::regclass AND NOT granted";
            while_orders_arrive(&system.site, number, system.site.db.wait_for(waiting, "2")).await;
            system.kill_daemons().await;
            system.start_daemons();
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_whatever_fails() {
    if !has_plugin("webhook") {
        return;
    }
    let count = count_from("PRITOK_TEST_FAULTS", 2 * Mishap::value_variants().len());
    for seed in seeds(1) {
        let mut random = Rng::with_seed(seed);
        let Some(outputs) = Receivers::start().await else { return };
        let (mut system, company) = System::start(seed, Loads::OfCounterparties, outputs).await;
        let business = Business::start(company, &system, random.fork());

        let mut deck = Mishap::value_variants().to_vec();
        for number in 0..count {
            if number % deck.len() == 0 {
                random.shuffle(&mut deck);
                system.order_load().await;
                post_many_orders(&system, (number / deck.len()) as u64);
            }
            let mishap = deck[number % deck.len()];
            println!("fault {number}: {mishap:?}");
            inflict(mishap, number, &mut system, &mut random).await;
            // Half the time the next fault strikes a system that has not recovered from this one.
            if random.bool() {
                system.recover().await;
            }
            pause(&mut random, 300).await;
        }

        until("every fault to have struck", || system.site.onec.faults_left() == 0).await;
        business.stop().await;
        let counters = system.site.onec.node().counters();
        system.assert_nothing_lost().await;
        println!("nothing was lost in {count} faults and {} packages", counters.received);
    }
}
