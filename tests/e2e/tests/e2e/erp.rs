//! A whole ERP, from an empty database to an equal warehouse. `PRITOK_TEST_ERP_OBJECTS` takes only so many objects.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use fastrand::Rng;
use onec_sim::presets::PLAN;
use onec_sim::{CALL_MEMORY_LIMIT, Config, Plan, RequestKind, Simulator};
use pritok_e2e::{Finished, Running, Site, program, project_root, skip};

const LOAD: [&str; 4] = ["full-load", "--all", "--batch-size", "100"];
const LOADED: &str = "SELECT object_full_name FROM metadata_objects_1c WHERE last_full_load_dt IS NOT NULL";
/// The entries of a large object.
const MANY: u64 = 220;
/// A step here has thousands of objects. Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(1800);

/// The `$metadata` of a real accounting base, which is not part of the project. `None` after reporting a skip.
fn real_metadata() -> Option<String> {
    let file = project_root().join("../shared/recordings/accounting-3.0/metadata.xml.xz");
    if !file.is_file() {
        skip("the $metadata of a real 1C is not in ../shared");
        return None;
    }
    let unpacked = Command::new(program("xz")?).arg("-dc").arg(file).output().unwrap();
    assert!(unpacked.status.success());
    Some(String::from_utf8(unpacked.stdout).unwrap())
}

/// Most objects get an entry or two, and some none. Gives the large ones: the first of each class, and a few more.
fn fill(onec: &Simulator, objects: &[String]) -> Vec<String> {
    let (mut classes, mut large) = (BTreeSet::new(), Vec::new());
    for (place, object) in objects.iter().enumerate() {
        if classes.insert(object.split('_').next()) || place % 400 == 0 {
            onec.fill(object, MANY);
            large.push(object.clone());
        } else {
            onec.fill(object, [1, 1, 2, 1, 0][place % 5]);
        }
    }
    large
}

/// People add, edit and delete: in a large object while it is read, and now and then in any other.
fn keep_changing(onec: &Simulator, objects: Vec<String>, large: Vec<String>) {
    let mut random = Rng::with_seed(1);
    onec.before_page(move |onec, request| {
        let being_read = large.iter().find(|object| request.target.starts_with(&format!("{object}?")));
        let (object, number) = match being_read {
            Some(object) if random.u8(..3) == 0 => (object, random.u64(..MANY + 20)),
            None if random.u8(..25) == 0 => (&objects[random.usize(..objects.len())], random.u64(..3)),
            _ => return,
        };
        let entry = onec.generate(object, number, random.u64(1..100));
        if random.u8(..4) == 0 { onec.delete(object, &entry) } else { onec.write(object, entry) }
    });
}

/// Waits while the process runs and `goes_on` holds.
async fn watch(running: &Running, mut goes_on: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while running.peak_mib() > 0 && goes_on().await {
        assert!(start.elapsed() < DEADLINE, "gave up waiting");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

async fn succeed(site: &Site, arguments: &[&str]) -> Finished {
    let (start, running) = (Instant::now(), site.pritok.start(arguments));
    watch(&running, async || true).await;
    println!("{arguments:?} took {:.0?}", start.elapsed());
    running.finish().await.exited(0)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_whole_erp_ends_equal_through_changes_a_kill_and_a_difficult_server() {
    let Some(metadata) = real_metadata() else { return };
    let count = std::env::var("PRITOK_TEST_ERP_OBJECTS").map_or(2513, |count| count.parse().unwrap());
    let mut site = Site::of(Config::from_metadata(&metadata).sample(count).plan(Plan::new(PLAN))).await;
    site.pritok = site.pritok.with("CDC1C_POLL_INTERVAL", 1);
    let objects = site.onec.objects();
    assert_eq!(objects.len(), count);
    let large = fill(&site.onec, &objects);
    site.onec.tune(|behaviour| {
        (behaviour.iis, behaviour.html_404, behaviour.sql_server_dates) = (true, true, true);
        behaviour.any_filter_cost = Duration::from_millis(110)..Duration::from_millis(140);
        (behaviour.max_page_entries, behaviour.max_loaded_rows) = (Some(60), Some(150));
        behaviour.memory_message = CALL_MEMORY_LIMIT;
        behaviour.short_page_every = Some(7);
    });

    succeed(&site, &["doctor"]).await;
    let daemon = site.replicate();
    keep_changing(&site.onec, objects.clone(), large);

    let killed = site.pritok.start(&LOAD);
    let loaded = async || {
        let tables: BTreeSet<_> = site.db.try_rows(LOADED).await.unwrap_or_default().into_iter().collect();
        objects.iter().filter(|object| tables.contains(*object)).count()
    };
    watch(&killed, async || loaded().await < count / 3).await;
    killed.signal("KILL");
    let killed = killed.finish().await;
    assert_eq!(killed.code, None, "it ended by itself:\n{}", killed.log);
    let before_kill = loaded().await;

    site.onec.clear_requests();
    let resumed = succeed(&site, &LOAD).await;
    assert_eq!(loaded().await, count);
    let pages = site.onec.requests_of(RequestKind::Page);
    let read: BTreeSet<_> = pages.iter().filter_map(|page| page.target.split('?').next()).collect();
    let read = objects.iter().filter(|object| read.contains(object.as_str())).count();
    assert!(read < count - before_kill / 2, "{read} objects were read, though {before_kill} had been loaded");
    assert!((killed.log + &resumed.log).contains(CALL_MEMORY_LIMIT));

    site.onec.before_page(|_, _| {});
    site.wait_until_drained().await;
    assert!(site.onec.node().counters().received > 0);
    let verified = succeed(&site, &["verify", "*", "--json"]).await.json();
    assert_eq!(verified["objects"].as_array().unwrap().len(), count);
    daemon.stop().await;

    assert_eq!(site.db.text("SELECT count(*) FROM pritok_quarantine").await, "0");
    site.assert_mirrored().await;

    site.pritok = site.pritok.with("PRITOK_VIEWS", true);
    succeed(&site, &["views", "update"]).await;
    let views = succeed(&site, &["views", "list", "--json"]).await.json();
    let tables = views["tables"].as_array().unwrap();
    assert_eq!(
        tables.len().to_string(),
        site.db.text("SELECT count(*) FROM pritok_names WHERE scope = ''").await
    );
    assert!(
        tables
            .iter()
            .flat_map(|table| table["views"].as_array().unwrap())
            .all(|view| view["problem"].is_null())
    );
    println!(
        "{} tables have views; {} of {} references have names",
        tables.len(),
        views["resolved_references"],
        views["references"]
    );
    if count == 2513 {
        assert_eq!(
            (tables.len(), &views["references"], &views["resolved_references"]),
            (4354, &8405.into(), &8046.into())
        );
    }
}
