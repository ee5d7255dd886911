//! Loading the `$metadata` of a large configuration.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use onec_sim::presets::trade;
use onec_sim::{Fault, Kind, Object, RequestKind};
use pritok_e2e::{Site, until};

pub async fn measure() {
    let names: Vec<_> = (0..38).map(|at| format!("РеквизитОбъекта{at}")).collect();
    let fields = || names.iter().map(|name| (name.as_str(), Kind::String));
    let document = |number| {
        let document = Object::document(&format!("Документ{number}")).part("Строки", fields().take(20));
        fields().fold(document, |document, (name, kind)| document.field(name, kind))
    };
    let site = Site::of((0..2000).map(document).fold(trade(), onec_sim::Config::object)).await;
    let (bytes, types) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let counters = (bytes.clone(), types.clone());
    site.onec.fail_once(
        RequestKind::Metadata,
        Fault::rewrite(move |body| {
            counters.0.store(body.len(), Ordering::Relaxed);
            counters.1.store(body.matches("<EntityType ").count(), Ordering::Relaxed);
            body
        }),
    );

    let daemon = site.replicate();
    until("the first poll", || !site.numbers(RequestKind::Select).is_empty()).await;
    let asked_at = |kind| site.onec.requests_of(kind)[0].at;
    let log = daemon.log();
    println!(
        "$metadata of {:.1} MB and {} entity types: read in {}, listed in metadata_objects_1c after {:.2?}, peak {} MiB",
        bytes.load(Ordering::Relaxed) as f64 / 1e6,
        types.load(Ordering::Relaxed),
        log.lines().find_map(|line| line.split_once("objects in ")).expect("a line about $metadata").1,
        asked_at(RequestKind::Select) - asked_at(RequestKind::Metadata),
        daemon.peak_mib(),
    );
}
