//! Pritok against the peer and against a bare `COPY`. `scripts/bench` builds and runs this.

mod contest;
mod server;
mod small;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use contest::{Contest, Outcome, Tool, Way};
use pritok_e2e::TestDatabase;
use workload::{Entries, Samples};

const PARTS: [&str; 5] = ["package", "load", "peer", "tenfold", "small"];
/// A round is so many runs at the usual size and then one at ten times it. The sizes take turns, so
/// that a machine whose speed drifts treats them alike.
const RUNS_A_ROUND: usize = 3;
const ROUNDS: usize = 3;

#[tokio::main]
async fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    assert!(wanted.iter().all(|part| PARTS.contains(&part.as_str())), "choose among {PARTS:?}");
    let has_workload = wanted.iter().any(|part| ["package", "load", "small"].contains(&part.as_str()));
    assert!(wanted.is_empty() || has_workload, "peer and tenfold go with package or load");
    let wants = |part: &str| wanted.is_empty() || wanted.iter().any(|wanted| wanted == part);
    let peer = std::env::var_os("PEER_HOME").map(PathBuf::from).filter(|_| wants("peer"));
    let samples = Samples::find().await;

    for (part, way, feed, copies) in
        [("package", Way::Package, &samples.orders, 1000), ("load", Way::FullLoad, &samples.products, 4000)]
    {
        if !wants(part) {
            continue;
        }
        let contest = |copies| Contest {
            way,
            metadata: samples.metadata.clone(),
            entries: Entries::repeated(feed, 0..copies),
        };
        let title = format!("{part} of {} entries", samples.source);
        let (mut usual, mut tenfold) =
            (Runs::of(contest(copies)), wants("tenfold").then(|| Runs::of(contest(copies * 10))));
        for _ in 0..ROUNDS {
            for _ in 0..RUNS_A_ROUND {
                usual.add().await;
            }
            if let Some(tenfold) = &mut tenfold {
                tenfold.add().await;
            }
        }
        let (db, ours) = usual.report(&title);
        if let Some(home) = &peer {
            let theirs = contest(copies).run(Tool::Peer(home), &db).await;
            contest::assert_agreement(&db).await;
            report("peer", &theirs);
            println!("  the tables agree; the peer takes {}", times_as_long(&theirs, &ours));
        }
        if let Some(tenfold) = tenfold {
            let (_, tenfold) = tenfold.report(&title);
            println!("  ten times the size takes {}", times_as_long(&tenfold, &ours));
        }
    }
    if wants("small") {
        let rows = std::env::var("TABLE_ROWS").map_or(5_000_000, |rows| rows.parse().expect("a number"));
        small::measure(&samples, rows).await;
    }
}

/// Pritok's runs at one workload, each with its floor.
struct Runs {
    contest: Contest,
    outcomes: Vec<Outcome>,
    floors: Vec<Duration>,
    /// With its number of rows.
    last: Option<(TestDatabase, u64)>,
}

impl Runs {
    fn of(contest: Contest) -> Self {
        Self { contest, outcomes: Vec::new(), floors: Vec::new(), last: None }
    }

    async fn add(&mut self) {
        let db = TestDatabase::create().await;
        self.outcomes.push(self.contest.run(Tool::Pritok, &db).await);
        let (rows, floor) = contest::copy_floor(&db).await.expect("a COPY");
        self.floors.push(floor);
        // Or autovacuum would do it during a later run.
        db.execute("VACUUM ANALYZE").await;
        self.last = Some((db, rows));
    }

    /// Gives the database of the last run, and the medians.
    fn report(self, title: &str) -> (TestDatabase, Outcome) {
        let Self { contest, outcomes, floors, last } = self;
        let (db, rows) = last.expect("a run");
        let usage = |of: fn(&Outcome) -> pritok_e2e::Usage| pritok_e2e::Usage {
            took: median(outcomes.iter().map(|outcome| of(outcome).took).collect()),
            peak_mib: outcomes.iter().map(|outcome| of(outcome).peak_mib).max().unwrap_or(0),
        };
        let outcome = Outcome {
            new: usage(|one| one.new),
            unchanged: usage(|one| one.unchanged),
            requests: outcomes[0].requests,
        };
        println!("\n{title}: {} MB, {rows} rows", contest.entries.megabytes());
        report("Pritok", &outcome);
        let floor = median(floors);
        println!(
            "  COPY: {floor:.2?}; new rows take Pritok {:.1} times as long",
            outcome.new.took.div_duration_f64(floor)
        );
        (db, outcome)
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn report(tool: &str, Outcome { new, unchanged, requests }: &Outcome) {
    let peak = new.peak_mib.max(unchanged.peak_mib);
    println!(
        "  {tool}: new {:.2?}, unchanged {:.2?}, peak {peak} MiB, {requests} requests",
        new.took, unchanged.took
    );
}

fn times_as_long(slower: &Outcome, faster: &Outcome) -> String {
    let [new, unchanged] = [(slower.new, faster.new), (slower.unchanged, faster.unchanged)]
        .map(|(slower, faster)| slower.took.div_duration_f64(faster.took));
    format!("{new:.1} times as long for new rows, and {unchanged:.1} for unchanged")
}
