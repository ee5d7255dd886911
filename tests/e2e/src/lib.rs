//! What the end-to-end tests share: a database for each test, the real program, and waiting.

mod api;
mod browser;
mod clickhouse;
mod clinic;
mod database;
pub mod manual;
mod mirror;
mod postgres;
mod program;
mod relay;
mod site;
mod sqlserver;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use api::{Api, TOKEN};
pub use browser::Browser;
pub use clickhouse::{ClickHouse, ClickHouseClient};
pub use clinic::{Clinic, Journal};
pub use database::TestDatabase;
pub use postgres::{Postgres, postgres_program};
pub use program::{Finished, Pritok, Running, Usage};
pub use relay::Relay;
pub use site::{DATE, Site};
pub use sqlserver::{Session, SqlServer};

/// Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value; what it says meanwhile explains a failure.
pub async fn eventually<T>(mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(state) => assert!(start.elapsed() < DEADLINE, "gave up waiting: {state}"),
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// Polls until the condition holds.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(async || if holds() { Ok(()) } else { Err(what.to_owned()) }).await;
}

/// Reports a test that cannot run here. Where skips are not allowed, it fails.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("PRITOK_TEST_NO_SKIPS").is_none(), "this test may not be skipped: {reason}");
    // Past the test runner's capture, which hides what passing tests print.
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {reason}",
        std::thread::current().name().unwrap_or_default()
    );
}

/// The seeds of a randomized test: so many from 0, or those that `PRITOK_TEST_SEEDS` gives as `7` or
/// `100..200`. Each is printed as it is taken, so a failing test shows its own last.
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let number = |text: &str| text.parse::<u64>().expect("PRITOK_TEST_SEEDS is a number or a range");
    let range = std::env::var("PRITOK_TEST_SEEDS").map_or(0..count, |given| match given.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&given)..number(&given) + 1,
    });
    range.inspect(|seed| println!("PRITOK_TEST_SEEDS={seed}"))
}

pub fn project_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A program on the path, or where Debian keeps those for administrators. `None` after reporting a skip.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = folders.map(|folder| folder.join(name)).find(|file| file.is_file());
    if found.is_none() {
        skip(&format!("{name} is not installed"));
    }
    found
}

pub fn is_root() -> bool {
    std::process::Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n")
}

/// A loopback port that was free a moment ago, for a program that cannot choose its own.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr()).expect("a port").port()
}

/// The recordings of a real 1C, which are not part of the project. `None` after reporting a skip.
pub fn recordings() -> Option<PathBuf> {
    shared("recordings/trade-8.5")
}

/// A folder of `../shared`. `None` after reporting a skip.
pub fn shared(name: &str) -> Option<PathBuf> {
    let folder = project_root().join("../shared").join(name);
    if !folder.is_dir() {
        skip(&format!("{name} is not in ../shared"));
    }
    folder.is_dir().then_some(folder)
}

/// `target/debug` or its like, found from the running test.
fn profile_dir() -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    test.ancestors().nth(2).expect("tests run from target/PROFILE/deps").to_owned()
}

/// A plugin that `scripts/build-plugins` made.
pub fn built_plugin(name: &str) -> PathBuf {
    let path = profile_dir().with_file_name("plugins").join(format!("{name}.wasm"));
    assert!(path.is_file(), "{} is missing: run the tests through scripts/test", path.display());
    path
}
