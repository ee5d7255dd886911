//! Loads and the exchange together, over data that keeps changing under them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use onec_sim::presets::{self, ORDER, ORDERED, OrderLine, PRODUCTS};
use onec_sim::{Record, Simulator, guid};
use pritok_e2e::{Site, seeds};

use super::*;

const OBJECTS: [(&str, &str, &str); 3] = [
    (PRODUCTS, "Catalog_Nomenklatura", "Ref_Key"),
    (ORDER, "Document_ZakazKlienta", "Ref_Key"),
    (ORDERED, "AccumulationRegister_ZakazyKlientov", "Recorder"),
];
const COUNT: u64 = 120;

/// Changes 1C at random. Number `n` is both a product and an order; once deleted it never returns.
struct Clerk {
    random: Rng,
    living: BTreeSet<u64>,
    next: u64,
    /// A name to put back at the next step, which makes the edit A, B, A.
    undo: Option<(u64, String)>,
}

impl Clerk {
    fn product(&mut self, number: u64) -> Record {
        presets::product(&guid(number), &number.to_string(), &format!("name {}", self.random.u8(..40)), "")
    }

    fn order(&mut self, number: u64) -> [(&'static str, Record); 2] {
        let date = format!("2026-0{}-1{}T10:00:00", self.random.u8(1..4), self.random.u8(..10));
        // Always two lines, so that a flagged row can only mean a deleted order.
        let lines = [(); 2].map(|()| OrderLine::new(&guid(1), self.random.u64(1..4), 100));
        let order = presets::order(&guid(number), &number.to_string(), &date, &lines);
        [(ORDER, order), (ORDERED, presets::order_movements(&guid(number), &date, &lines))]
    }

    fn step(&mut self, onec: &Simulator) {
        if let Some((number, name)) = self.undo.take() {
            return onec.edit(PRODUCTS, &guid(number), |product| product.set("Description", name));
        }
        let number = *self.living.iter().nth(self.random.usize(..self.living.len())).unwrap();
        match self.random.u8(..10) {
            0 => {
                self.next += 1;
                self.living.insert(self.next);
                onec.write(PRODUCTS, self.product(self.next));
                onec.write_all(self.order(self.next));
            }
            1..=2 => onec.write(PRODUCTS, self.product(number)),
            3..=4 => {
                let product = onec.read(PRODUCTS, &Record::object(&guid(number))).unwrap();
                self.undo = product.get("Description").map(|name| (number, name.to_owned()));
                onec.write(PRODUCTS, self.product(number));
            }
            5..=8 => onec.write_all(self.order(number)),
            _ if self.living.len() < 80 => {}
            _ => {
                self.living.remove(&number);
                for (object, _, _) in OBJECTS {
                    let identity = Record::record_set(ORDER, &guid(number), []).set("Ref_Key", guid(number));
                    onec.delete(object, &identity);
                }
            }
        }
    }
}

/// From here on every flag that is ever set leaves a trace, however briefly it stood.
async fn trace_flags(site: &Site) {
    site.db
        .execute(
            "CREATE TABLE flagged (key text);
             CREATE FUNCTION trace() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN INSERT INTO flagged VALUES (to_jsonb(NEW) ->> TG_ARGV[0]); RETURN NULL; END $$",
        )
        .await;
    for (object, table, key) in OBJECTS {
        load(site, object, &[]).await;
        let trigger = format!(
            r#"CREATE TRIGGER trace AFTER INSERT OR UPDATE ON "{table}"
               FOR EACH ROW WHEN (NEW.is_deleted_or_empty) EXECUTE FUNCTION trace('{key}')"#
        );
        site.db.execute(&trigger).await;
    }
}

async fn converge(seed: u64) {
    let site = Site::trade().await;
    trace_flags(&site).await;
    let mut clerk =
        Clerk { random: Rng::with_seed(seed), living: (0..COUNT).collect(), next: COUNT, undo: None };
    for number in 0..COUNT {
        site.onec.write_unregistered(PRODUCTS, clerk.product(number));
        clerk
            .order(number)
            .into_iter()
            .for_each(|(object, record)| site.onec.write_unregistered(object, record));
    }
    let deletions_arrive = seed.is_multiple_of(2);
    site.onec
        .tune(|behaviour| (behaviour.deletions_arrive, behaviour.tie_seed) = (deletions_arrive, Some(seed)));
    let batch_size = clerk.random.u8(10..30).to_string();
    let clerk = Arc::new(Mutex::new(clerk));
    let busy = clerk.clone();
    site.onec.before_page(move |onec, _| (0..3).for_each(|_| busy.lock().unwrap().step(onec)));

    let reader = site.replicate();
    let load_all = async || {
        let start = |(object, _, _)| {
            site.pritok.start(&["full-load", object, "--mark-missing", "--batch-size", &batch_size])
        };
        for loading in OBJECTS.map(start) {
            loading.finish().await.exited(0);
        }
    };
    load_all().await;
    load_all().await;
    site.onec.before_page(|_, _| {});
    site.wait_until_drained().await;
    // Where packages bring no deletions, only a load that begins after the last one can find it.
    if !deletions_arrive {
        load_all().await;
    }
    reader.stop().await;

    site.assert_mirrored().await;
    let flagged = site.db.rows("SELECT DISTINCT key FROM flagged").await;
    let clerk = clerk.lock().unwrap();
    let wronged: Vec<_> = clerk.living.iter().filter(|number| flagged.contains(&guid(**number))).collect();
    assert!(
        !flagged.is_empty() && wronged.is_empty(),
        "{} flagged, of them living: {wronged:?}",
        flagged.len()
    );
}

#[tokio::test]
async fn whatever_changes_during_loads_the_warehouse_ends_equal_and_no_living_row_is_ever_flagged() {
    for seed in seeds(4) {
        converge(seed).await;
    }
}
