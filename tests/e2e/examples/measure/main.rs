//! The measurements in `docs/reference/performance.md`. `scripts/measure` builds and runs this.

mod changes;
mod growth;
mod handlers;
mod loads;
mod marts;
mod metadata;
mod outputs;
mod sqlserver;
mod totals;

const PARTS: [&str; 15] = [
    "metadata",
    "latency",
    "increment",
    "instances",
    "changes",
    "mart",
    "mart-build",
    "marts",
    "totals",
    "clickhouse",
    "load",
    "sqlserver",
    "scanning",
    "objects",
    "retry",
];

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    assert!(wanted.iter().all(|part| PARTS.contains(&part.as_str())), "choose among {PARTS:?}");
    let is_chosen = |name: &str| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name);
    if is_chosen("metadata") {
        metadata::measure().await;
    }
    if is_chosen("latency") {
        handlers::latency().await;
    }
    if is_chosen("increment") {
        handlers::increment().await;
    }
    if is_chosen("instances") {
        handlers::instances().await;
    }
    if is_chosen("changes") {
        changes::measure().await;
    }
    if is_chosen("mart") {
        marts::increments().await;
    }
    if is_chosen("mart-build") {
        marts::first_build().await;
    }
    if is_chosen("marts") {
        marts::many().await;
    }
    if is_chosen("totals") {
        totals::measure().await;
    }
    if is_chosen("clickhouse") {
        outputs::clickhouse().await;
    }
    if is_chosen("load") {
        loads::memory().await;
    }
    if is_chosen("sqlserver") {
        sqlserver::first_load().await;
    }
    if is_chosen("scanning") {
        loads::scanning().await;
    }
    if is_chosen("objects") {
        growth::objects().await;
    }
    if is_chosen("retry") {
        growth::retry().await;
    }
}
