//! Everything at once: two daemons, both sources, marts from plugins and from files, a webhook, and both outputs.

use std::collections::HashSet;
use std::sync::Arc;

use onec_sim::presets::{self, COUNTERPARTIES, Company, ORDER};
use onec_sim::{Fault, Node, Record, RequestKind, Simulator, guid};
use pritok_e2e::{Clinic, Postgres, Relay, Running, Site, TestDatabase, built_plugin, eventually};
use serde_json::Value;
use tokio::sync::Mutex;

use super::disk::Disk;
use crate::handlers::convergence::{MARTS, assert_marts};
use crate::handlers::receiver::Receiver;
use crate::handlers::with_cache;
use crate::marts::{SALES, assert_equal};
use crate::outputs::Receivers;

pub const LEASE_SECONDS: u64 = 3;
pub const PATIENTS: &str = "Patients";
const ORDERS: &str = "Document_ZakazKlienta";

/// What both outputs send.
const SENT: [&str; 4] = [ORDERS, "AccumulationRegister_ZakazyKlientov", PATIENTS, "Sales"];

/// Incremental marts over each source, and one over both of them that is recomputed whole.
const SQL_MARTS: [(&str, &str); 3] = [
    ("Sales", SALES),
    ("Names", r#"SELECT left("Name", 9) AS name, count(*), max("Id") FROM "Patients" GROUP BY 1"#),
    (
        "Ranks",
        r#"SELECT product, rank() OVER (ORDER BY ordered), (SELECT count(*) FROM "Names") FROM "Sales""#,
    ),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loads {
    /// A load would make up for a lost package, so only the counterparties are ever loaded. The webhook runs too.
    OfCounterparties,
    Automatic,
}

pub struct System {
    pub loads: Loads,
    /// The one that the daemons read.
    pub node: Node,
    pub daemons: [Running; 2],
    pub site: Site,
    pub clinic: Arc<Clinic>,
    /// While it is held, the sources do not change.
    pub standstill: Arc<Mutex<()>>,
    pub relay: Relay,
    pub receiver: Receiver,
    pub outputs: Receivers,
    pub spool: Disk,
    pub postgres: Postgres,
}

impl System {
    pub async fn start(seed: u64, loads: Loads, outputs: Receivers) -> (Self, Company) {
        let (postgres, spool, receiver) = (Postgres::start().await, Disk::new(), Receiver::start().await);
        let db = TestDatabase::create_on(&postgres.url).await;
        let relay = Relay::to(&db).await;
        let mut site = Site::between(Simulator::start(presets::trade()).await, db);
        let clinic = Clinic::beside(&site.db, &site.pritok).await;
        clinic.journaled(PATIENTS).await;
        // It is never removed, so no check compares two empty tables.
        clinic.put(PATIENTS, 1_000_000, "Пациент").await;
        site.pritok = with_cache(&clinic.pritok)
            .with("CDC1C_DB_URL", &relay.url)
            .with("PRITOK_SPOOL_DIR", spool.path().display())
            .with("PRITOK_LEASE_TIME", LEASE_SECONDS)
            .with("PRITOK_SETTLE_TIME", 1)
            .with("PRITOK_ANSWER_TIMEOUT", 2)
            .with("PRITOK_HANDLER_GRACE", 1)
            .with("PRITOK_AUTO_FULL_LOAD", loads == Loads::Automatic);
        for number in 0..300 {
            site.onec
                .write_unregistered(COUNTERPARTIES, Record::object(&guid(number)).set("Description", number));
        }
        for plugin in ["zakazy_klientov", "zakazy_klientov_grouped"] {
            site.pritok.drop_plugin(&built_plugin(plugin));
        }
        for (name, query) in SQL_MARTS {
            site.pritok.write_mart(name, query);
        }
        let mut settings = outputs.settings(&format!("tables = {SENT:?}\ntimeout = 3"));
        if loads == Loads::OfCounterparties {
            site.pritok.drop_plugin(&built_plugin("webhook"));
            settings.push_str(&format!(
                "[[handler]]\nplugin = 'webhook'\nallow_hosts = ['{}']\nsettings = {{ url = '{}', tables = ['{ORDERS}'] }}",
                receiver.host,
                receiver.url()
            ));
        }
        site.pritok.write_config(&settings);

        let daemons = [(); 2].map(|()| site.pritok.start(&[]));
        if loads == Loads::OfCounterparties {
            // The webhook sends only what comes after its start.
            site.db
                .wait_for("SELECT last_run_at IS NOT NULL FROM handlers_1c WHERE name = 'Webhook'", "t")
                .await;
            // A new field queues a load of the orders all the same. It is an empty string in the old ones, so none is needed.
            site.db.execute(&format!(
                "CREATE FUNCTION no_load() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.full_load_is_required := false; RETURN NEW; END';
                 CREATE TRIGGER no_load BEFORE UPDATE ON metadata_objects_1c FOR EACH ROW
                     WHEN (NEW.object_full_name = '{ORDER}') EXECUTE FUNCTION no_load()"
            )).await;
        } else {
            site.db.wait_for("SELECT count(*) FROM handlers_1c", "7").await;
        }
        let company = Company::open(&site.onec, seed);
        let system = Self {
            loads,
            node: site.onec.node(),
            daemons,
            site,
            clinic: Arc::new(clinic),
            standstill: Arc::default(),
            relay,
            receiver,
            outputs,
            spool,
            postgres,
        };
        system.order_load().await;
        (system, company)
    }

    pub async fn kill_daemons(&self) {
        self.daemons.iter().for_each(|daemon| daemon.signal("KILL"));
        let sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'pritok %'";
        self.site.db.wait_for(sessions, "0").await;
    }

    pub fn start_daemons(&mut self) {
        self.daemons = [(); 2].map(|()| self.site.pritok.start(&[]));
    }

    pub async fn wait_until_delivered(&self) {
        let next = self.node.counters().sent + 1;
        let is_delivered = || self.node.pending() == 0 || self.node.counters().received >= next;
        pritok_e2e::until("the changes made so far", is_delivered).await;
    }

    pub async fn order_load(&self) {
        let order = format!(
            "UPDATE metadata_objects_1c SET full_load_is_required = true WHERE object_full_name = '{COUNTERPARTIES}' RETURNING 1"
        );
        self.site.db.wait_for(&order, "1").await;
    }

    pub async fn spoil_reply(&self, request: RequestKind, fault: Fault) {
        self.site.onec.fail_once(request, fault);
        if request == RequestKind::Page {
            self.order_load().await;
        }
    }

    /// Waits until a change made now has come through, which shows that the daemons are at work again.
    pub async fn recover(&self) {
        let next = self.site.onec.node().counters().sent + 1;
        pritok_e2e::until("a further package", || self.site.onec.node().counters().received >= next).await;
    }

    /// Once the sources stand still.
    pub async fn assert_caught_up(&self) {
        let Self { site, clinic, .. } = self;
        site.wait_until_drained().await;
        site.db.wait_for("SELECT bool_or(full_load_is_required) FROM metadata_objects_1c", "f").await;
        site.assert_mirrored().await;
        let loaded =
            format!("SELECT count(*) FROM replicator_1c_log WHERE type = 'full' AND object = '{ORDER}'");
        assert_eq!(site.db.text(&loaded).await, "0");
        clinic.wait_until_mirrored(PATIENTS).await;

        let busy = "SELECT name, last_error FROM handlers_1c
                    WHERE update_is_required OR full_rebuild_is_required OR last_error IS NOT NULL OR last_run_at IS NULL";
        site.db.wait_for(busy, "").await;
        self.assert_marts_and_outputs().await;
        self.assert_webhook_saw_all().await;
    }

    pub async fn assert_marts_and_outputs(&self) {
        assert_marts(&self.site.db, &MARTS[..2]).await;
        for (name, query) in SQL_MARTS {
            assert_equal(&self.site, name, query).await;
        }
        self.outputs.assert_equal(&self.site.db, &SENT).await;
    }

    /// Once the sources have stopped for good.
    pub async fn assert_nothing_lost(self) {
        self.assert_caught_up().await;
        let leftovers = "SELECT relname::text FROM pg_class WHERE relpersistence = 't'
                         UNION ALL SELECT id FROM writes_in_process_1c UNION ALL SELECT object FROM pritok_loads
                         UNION ALL SELECT digest::text FROM pritok_load_keys UNION ALL SELECT reason FROM pritok_quarantine";
        self.site.db.wait_for(leftovers, "").await;
        let pids = self.daemons.each_ref().map(Running::pid);
        eventually(async || match self.spool.files(&pids).as_slice() {
            [] => Ok(()),
            files => Err(format!("spool files {files:?}")),
        })
        .await;
        for daemon in self.daemons {
            daemon.stop().await;
        }
    }

    /// Versions within one window are sent as one, so it is each row's last that must have come.
    async fn assert_webhook_saw_all(&self) {
        let version = |row: &Value| format!("{}|{}", row["Ref_Key"], row["merged_on"]);
        let mut seen = HashSet::new();
        // A daemon that was killed may have sent half a request.
        for body in self.receiver.requests().iter().filter_map(|request| request.body.parse::<Value>().ok()) {
            seen.extend(body["changes"].as_array().unwrap().iter().map(|change| version(&change["row"])));
        }
        let stored = self
            .site
            .db
            .rows(&format!(r#"SELECT to_jsonb("Ref_Key"), to_jsonb(merged_on) FROM "{ORDERS}""#))
            .await;
        let unseen: Vec<_> = stored.iter().filter(|version| !seen.contains(*version)).collect();
        assert!(
            !stored.is_empty() && unseen.is_empty(),
            "of {} orders the webhook missed {unseen:?}",
            stored.len()
        );
    }
}
