//! What the benchmark stores: a few entries, repeated under new keys.

use std::fs;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use onec_sim::{Fault, RequestKind, guid};
use pritok_e2e::{Site, recordings};

const KEY_TAG: &str = "<d:Ref_Key>";
const GUID_BYTES: usize = 36;

pub struct Samples {
    pub source: &'static str,
    pub metadata: Bytes,
    /// Orders with their movements.
    pub orders: String,
    pub products: String,
}

/// The entries of a feed, which can be served in part.
#[derive(Clone)]
pub struct Entries {
    head: Bytes,
    body: Bytes,
    starts: Arc<Vec<usize>>,
}

impl Samples {
    pub async fn find() -> Self {
        let Some(folder) = recordings() else { return Self::simulated().await };
        let read = |name| fs::read_to_string(folder.join(name)).expect(name);
        Self {
            source: "recorded",
            metadata: read("metadata.xml").into(),
            orders: read("package-2-orders.xml"),
            products: read("package-1-products.xml"),
        }
    }

    /// With about as many rows as the recordings have.
    async fn simulated() -> Self {
        let site = Site::trade().await;
        let replies = Arc::new(Mutex::new(Vec::new()));
        for kind in [RequestKind::Metadata, RequestKind::Select, RequestKind::Select] {
            let replies = replies.clone();
            let keep = move |body: String| {
                replies.lock().expect("no panic").push(body.clone());
                body
            };
            site.onec.fail_once(kind, Fault::rewrite(keep));
        }
        (100..105).for_each(|number| site.post_order(number, &[1, 2, 3, 4, 5, 6, 7]));
        site.once().await;
        (200..220).for_each(|number| site.put_product(number, "Чайник «Ока»"));
        site.once().await;
        let replies = std::mem::take(&mut *replies.lock().expect("no panic"));
        let [metadata, orders, products] = replies.try_into().expect("three replies");
        Self { source: "simulated", metadata: metadata.into(), orders, products }
    }
}

impl Entries {
    /// The feed's entries once for each number, under keys that the number decides.
    pub fn repeated(feed: &str, copies: Range<u64>) -> Self {
        let (head, sample) = feed.split_at(feed.find("<entry").expect("an entry"));
        let sample = sample.trim_end().trim_end_matches("</feed>");
        let mut keys: Vec<_> = sample.split(KEY_TAG).skip(1).map(|after| &after[..GUID_BYTES]).collect();
        keys.sort_unstable();
        keys.dedup();
        let places = |text| sample.match_indices(text).map(|(at, _)| at).collect::<Vec<_>>();
        let (entries, keys): (_, Vec<_>) = (places("<entry"), keys.into_iter().map(places).collect());

        let (mut body, mut starts) = (Vec::with_capacity(sample.len() * copies.clone().count()), Vec::new());
        for copy in copies {
            let base = body.len();
            body.extend_from_slice(sample.as_bytes());
            starts.extend(entries.iter().map(|at| base + at));
            for (places, number) in keys.iter().zip(copy * keys.len() as u64..) {
                // Scattered, as 1C's are, so that an index is not only appended to.
                let key = guid(number);
                places.iter().for_each(|at| body[base + at..][..GUID_BYTES].copy_from_slice(key.as_bytes()));
            }
        }
        starts.push(body.len());
        Self { head: head.to_owned().into(), body: body.into(), starts: Arc::new(starts) }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn megabytes(&self) -> usize {
        (self.body.len() + 500_000) / 1_000_000
    }

    /// A feed in pieces, none of them copied.
    pub fn feed(&self, skip: usize, top: usize) -> Vec<Bytes> {
        let start = |entry: usize| self.starts[entry.min(self.count())];
        vec![
            self.head.clone(),
            self.body.slice(start(skip)..start(skip.saturating_add(top))),
            "</feed>".into(),
        ]
    }
}
