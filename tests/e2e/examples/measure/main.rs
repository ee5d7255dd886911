//! The measurements in `docs/performance.md`. `scripts/measure` builds and runs this.

mod handlers;
mod metadata;
mod package;

use pritok_e2e::Running;

#[tokio::main]
async fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let wants = |name: &str| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name);
    if wants("metadata") {
        metadata::measure().await;
    }
    if wants("latency") {
        handlers::latency().await;
    }
    if wants("increment") {
        handlers::increment().await;
    }
    if wants("package") {
        package::measure().await;
    }
}

/// The most memory that the process has had resident so far.
fn peak_mib(process: &Running) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid()))
        .expect("a running process on Linux");
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    kib.expect("VmHWM").div_ceil(1024)
}
