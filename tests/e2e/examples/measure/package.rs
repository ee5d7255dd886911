//! Storing large packages: recorded entries repeated under new keys, or simulated ones.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use onec_sim::{Fault, Options, RequestKind, Simulator};
use pritok_e2e::{Site, recordings};

struct Sample {
    source: &'static str,
    metadata: String,
    package: String,
}

async fn sample() -> Sample {
    if let Some(folder) = recordings() {
        let read = |name| fs::read_to_string(folder.join(name)).expect(name);
        return Sample {
            source: "recorded",
            metadata: read("metadata.xml"),
            package: read("package-2-orders.xml"),
        };
    }
    let site = Site::trade().await;
    site.post_order(7, &[1, 2, 3, 4, 5]);
    let [metadata, package] = [RequestKind::Metadata, RequestKind::Select].map(|kind| {
        let seen = Arc::new(Mutex::new(String::new()));
        let keep = seen.clone();
        site.onec.fail_once(
            kind,
            Fault::rewrite(move |body| {
                keep.lock().expect("no panic").clone_from(&body);
                body
            }),
        );
        seen
    });
    site.once().await;
    let take = |seen: Arc<Mutex<String>>| seen.lock().expect("no panic").clone();
    Sample { source: "simulated", metadata: take(metadata), package: take(package) }
}

/// Writes the sample's entries again and again, each time under new keys, up to the given size.
fn write_package(path: &Path, sample: &str, bytes: usize) -> std::io::Result<()> {
    let (head, entries) = sample.split_at(sample.find("<entry").expect("an entry"));
    let entries = entries.trim_end().trim_end_matches("</feed>");
    let keys: Vec<_> = entries.split("<d:Ref_Key>").skip(1).map(|after| &after[..36]).collect();
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(head.as_bytes())?;
    for copy in 0..bytes.div_ceil(entries.len()) {
        let rekeyed = keys
            .iter()
            .fold(entries.to_owned(), |text, key| text.replace(key, &format!("{}{copy:012x}", &key[..24])));
        file.write_all(rekeyed.as_bytes())?;
    }
    file.write_all(b"</feed>")?;
    file.flush()
}

pub async fn measure() {
    let sample = sample().await;
    for megabytes in [160, 1600] {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let path = |name| folder.path().join(name);
        fs::write(path("metadata.xml"), &sample.metadata).expect("room on disk");
        write_package(&path("package-1-new.xml"), &sample.package, megabytes * 1_000_000)
            .expect("room on disk");
        fs::hard_link(path("package-1-new.xml"), path("package-2-unchanged.xml")).expect("a link");

        let site =
            Site::around(Simulator::replay(folder.path(), Options::default()).await.expect("a replay")).await;
        let daemon = site.replicate();
        while site.onec.node().counters().received < 2 {
            assert!(!daemon.log().contains("Trying again"), "{}", daemon.log());
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        let (selects, acknowledgements) =
            (site.onec.requests_of(RequestKind::Select), site.onec.requests_of(RequestKind::Acknowledge));
        let took = |at: usize| acknowledgements[at].at - selects[at].at;
        let counts = "SELECT sum(inserted_row_count), sum(updated_row_count) FROM replicator_1c_log";
        println!(
            "package of {megabytes} MB, {} entries, inserted|updated {}: new {:.2?}, unchanged {:.2?}, peak {} MiB",
            sample.source,
            site.db.text(counts).await,
            took(0),
            took(1),
            crate::peak_mib(&daemon),
        );
    }
}
