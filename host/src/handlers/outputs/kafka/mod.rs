//! Kafka as a receiver. A table is a topic, a row is a JSON message, and a deleted row is a tombstone.

mod client;
mod message;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::progress::TableProgress;
use super::receiver::{Batch, Receiver, SendResult, Target};
use super::source::SourceTable;
use crate::config::KafkaSettings;
use crate::model::copy;
use client::{BATCH_BYTES, Client};

pub struct Kafka {
    settings: KafkaSettings,
    timeout: Duration,
    lease: Duration,
    /// Made when it is first used.
    client: Mutex<Option<Arc<Client>>>,
}

impl Kafka {
    /// After `lease`, another process can take the output from one that is frozen.
    pub fn new(settings: &KafkaSettings, timeout: Duration, lease: Duration) -> Self {
        Self { settings: settings.clone(), timeout, lease, client: Mutex::default() }
    }

    fn client(&self) -> SendResult<Arc<Client>> {
        let mut kept = self.client.lock().unwrap_or_else(PoisonError::into_inner);
        let client = match kept.take() {
            Some(client) => client,
            None => Arc::new(Client::new(&self.settings, self.timeout, self.lease)?),
        };
        Ok(kept.insert(client).clone())
    }
}

impl Receiver for Kafka {
    fn kind(&self) -> &'static str {
        "Kafka"
    }

    fn destination(&self) -> String {
        format!("{} {}", self.settings.brokers, self.settings.topic_prefix)
    }

    fn check(&self) -> BoxFuture<'_, SendResult<String>> {
        Box::pin(async {
            Ok(format!("Kafka answers, and lists {} brokers", self.client()?.count_brokers().await?))
        })
    }

    fn open<'a>(
        &'a self,
        table: &'a SourceTable,
        _: &TableProgress,
    ) -> BoxFuture<'a, SendResult<Box<dyn Target + 'a>>> {
        Box::pin(async move {
            let name = message::topic_name(&self.settings.topic_prefix, &table.bare_name);
            Ok(Box::new(Topic { client: self.client()?, table, name }) as Box<dyn Target>)
        })
    }

    fn reset(&self) {
        // A broker refuses a request that arrives late only if the newer ones come from the same producer.
        self.client.lock().unwrap_or_else(PoisonError::into_inner).take_if(|client| client.is_broken());
    }

    fn is_log(&self) -> bool {
        true
    }
}

struct Topic<'a> {
    client: Arc<Client>,
    table: &'a SourceTable,
    name: String,
}

impl Target for Topic<'_> {
    fn select_list(&self) -> String {
        message::select_list(self.table)
    }

    fn encode(&self, row: &[u8], batch: &mut Batch) -> SendResult<()> {
        let mut fields = copy::values(row);
        batch.add(fields.next().flatten().unwrap_or_default(), fields.next().flatten());
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        BATCH_BYTES
    }

    fn key_text(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key).into_owned()
    }

    fn create(&self) -> BoxFuture<'_, SendResult<bool>> {
        Box::pin(async {
            match self.client.ends(&self.name).await? {
                Some(ends) => Ok(!ends.is_empty()),
                None => self.client.create_topic(&self.name).await.map(|()| false),
            }
        })
    }

    fn send(&self, batch: Batch, confirmed_at: Instant) -> BoxFuture<'_, SendResult<()>> {
        Box::pin(async move { self.client.send(&self.name, &batch, confirmed_at).await })
    }

    fn publish(&self) -> BoxFuture<'_, SendResult<()>> {
        Box::pin(async { Ok(()) })
    }

    fn read_back(&self, out: mpsc::Sender<Batch>) -> BoxFuture<'_, SendResult<()>> {
        Box::pin(self.client.read(&self.name, out))
    }
}
