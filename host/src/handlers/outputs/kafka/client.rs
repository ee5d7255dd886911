//! The requests to Kafka, through librdkafka.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer, PurgeConfig};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use tokio::sync::mpsc;

use super::message;
use crate::config::KafkaSettings;
use crate::handlers::failure;
use crate::handlers::outputs::receiver::{Batch, SendError, SendResult};

pub const BATCH_BYTES: usize = 2 << 20;
const NO_ANSWER: &str = "the broker did not answer";
/// For requests that carry no rows.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(100);
const AUTO_CREATE: &str = "allow.auto.create.topics";
const BROKERS_DEFAULT: i32 = -1;

/// The user's properties override these. The partitioner is that of the Java client.
const FOR_PRODUCER: [(&str, &str); 6] = [
    ("acks", "all"),
    ("enable.idempotence", "true"),
    ("partitioner", "murmur2_random"),
    ("compression.type", "lz4"),
    ("queue.buffering.max.messages", "1000000"),
    ("topic.metadata.refresh.interval.ms", "30000"),
];
const FOR_CONSUMER: [(&str, &str); 4] = [
    ("group.id", "pritok"),
    ("enable.auto.commit", "false"),
    ("enable.partition.eof", "true"),
    ("queued.max.messages.kbytes", "16384"),
];

/// librdkafka retries by itself, and a request then only times out. This keeps the cause.
#[derive(Clone, Default)]
struct LastError(Arc<Mutex<Option<String>>>);

impl ClientContext for LastError {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::trace!("librdkafka: {facility}: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for LastError {}

pub struct Client {
    settings: KafkaSettings,
    producer: FutureProducer<LastError>,
    admin: AdminClient<LastError>,
    last_error: LastError,
    timeout: Duration,
    lease: Duration,
}

/// Takes the unsent messages back, so that none goes out after its call was cancelled.
struct PurgeOnDrop<'a>(&'a FutureProducer<LastError>);

impl Drop for PurgeOnDrop<'_> {
    fn drop(&mut self) {
        if self.0.in_flight_count() > 0 {
            self.0.purge(PurgeConfig::default().queue().inflight().non_blocking());
        }
    }
}

fn config(settings: &KafkaSettings, defaults: &[(&str, &str)]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &settings.brokers).set("client.id", "pritok");
    // A topic that was deleted would come back without its rows, and no one would notice.
    config.set(AUTO_CREATE, "false");
    let own = settings.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    config
        .extend(defaults.iter().copied().chain(own).map(|(name, value)| (name.to_owned(), value.to_owned())));
    config
}

fn not_started(error: KafkaError) -> SendError {
    // The error's own text has the value, which may be a password.
    let reason = match error {
        KafkaError::ClientConfig(_, reason, ..) => reason,
        other => other.to_string(),
    };
    SendError::Output(failure(format!("cannot start the Kafka client: {reason}. Check [output.properties]")))
}

fn reason(error: &KafkaError) -> String {
    error.rdkafka_error_code().map_or_else(|| error.to_string(), |code| code.to_string())
}

impl Client {
    pub fn new(settings: &KafkaSettings, timeout: Duration, lease: Duration) -> SendResult<Self> {
        // What a frozen process had queued must expire before another process sends newer rows.
        let lifetime = timeout.min(lease * 2 / 3).as_millis().to_string();
        let last_error = LastError::default();
        let producer = config(settings, &[&FOR_PRODUCER[..], &[("message.timeout.ms", &lifetime)]].concat());
        Ok(Self {
            settings: settings.clone(),
            producer: producer.create_with_context(last_error.clone()).map_err(not_started)?,
            admin: config(settings, &[]).create_with_context(LastError::default()).map_err(not_started)?,
            last_error,
            timeout,
            lease,
        })
    }

    pub fn is_broken(&self) -> bool {
        self.producer.client().fatal_error().is_some()
    }

    fn short_timeout(&self) -> Duration {
        self.timeout.min(SHORT_TIMEOUT)
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> SendResult<T> + Send + 'static,
    ) -> SendResult<T> {
        let this = self.clone();
        tokio::task::spawn_blocking(move || work(&this)).await.map_err(|error| failure(error.to_string()))?
    }

    fn unreachable(&self, error: &KafkaError) -> SendError {
        let cause = self.last_error.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        SendError::Output(failure(format!(
            "cannot reach Kafka at {}: {}. Check `brokers`, and the properties for TLS and SASL",
            self.settings.brokers,
            cause.unwrap_or_else(|| reason(error))
        )))
    }

    /// Through the producer, whose errors are kept.
    pub async fn count_brokers(self: &Arc<Self>) -> SendResult<usize> {
        self.blocking(|this| match this.producer.client().fetch_metadata(None, this.short_timeout()) {
            Ok(metadata) => Ok(metadata.brokers().len()),
            Err(error) => Err(this.unreachable(&error)),
        })
        .await
    }

    /// The offset after the last message, for each partition that has messages. `None` if the topic does not exist.
    pub async fn ends(self: &Arc<Self>, topic: &str) -> SendResult<Option<HashMap<i32, i64>>> {
        let name = topic.to_owned();
        let ends = self.blocking(move |this| {
            let (client, timeout) = (this.admin.inner(), this.short_timeout());
            let failed = |why: String| failure(format!("cannot look up the topic {name}: {why}"));
            let metadata =
                client.fetch_metadata(Some(&name), timeout).map_err(|error| failed(reason(&error)))?;
            let mut ends = HashMap::new();
            for topic in metadata.topics() {
                match topic.error().map(Code::from) {
                    Some(Code::UnknownTopicOrPartition) => return Ok(None),
                    Some(code) => return Err(failed(code.to_string()).into()),
                    None => {}
                }
                for partition in topic.partitions() {
                    let marks = client.fetch_watermarks(&name, partition.id(), timeout);
                    let (start, end) = marks.map_err(|error| failed(reason(&error)))?;
                    ends.extend((start < end).then_some((partition.id(), end)));
                }
            }
            Ok(Some(ends))
        });
        let ends = ends.await;
        // If no broker answers, that is the error to report.
        if ends.is_err() {
            self.count_brokers().await?;
        }
        ends
    }

    /// The cause of an error in sending, if it is that the brokers or the topic are gone.
    async fn or_lost(self: &Arc<Self>, topic: &str, error: SendError) -> SendError {
        match self.ends(topic).await {
            Ok(None) => SendError::Lost(failure(format!("the topic {topic} does not exist"))),
            Err(unreachable @ SendError::Output(_)) => unreachable,
            _ => error,
        }
    }

    /// If the request is refused, a broker may still create the topic by itself, though without compaction.
    pub async fn create_topic(self: &Arc<Self>, topic: &str) -> SendResult<()> {
        let Some(refusal) = self.request_topic(topic).await else { return Ok(()) };
        let name = topic.to_owned();
        let ask = self.blocking(move |this| {
            let asking: AdminClient<_> = config(&this.settings, &[])
                .set(AUTO_CREATE, "true")
                .create_with_context(LastError::default())
                .map_err(not_started)?;
            let metadata = asking.inner().fetch_metadata(Some(&name), this.short_timeout());
            Ok(metadata.is_ok_and(|metadata| metadata.topics().iter().all(|topic| topic.error().is_none())))
        });
        let problem = format!("cannot create the topic {topic}: {refusal}");
        if !ask.await? {
            return Err(failure(format!("{problem}. Create it, and give it cleanup.policy=compact")).into());
        }
        tracing::warn!("{problem}. The broker has created it itself, so give it cleanup.policy=compact");
        Ok(())
    }

    /// Returns why it was not created.
    async fn request_topic(&self, topic: &str) -> Option<String> {
        let topic = NewTopic::new(topic, BROKERS_DEFAULT, TopicReplication::Fixed(BROKERS_DEFAULT));
        let (topics, timeout) = ([topic.set("cleanup.policy", "compact")], Some(self.short_timeout()));
        let options = AdminOptions::new().request_timeout(timeout).operation_timeout(timeout);
        match self.admin.create_topics(&topics, &options).await.map(|mut results| results.pop()) {
            Ok(Some(Err((_, code)))) if code != Code::TopicAlreadyExists => Some(code.to_string()),
            Ok(_) => None,
            Err(KafkaError::AdminOp(Code::OperationTimedOut)) => Some(NO_ANSWER.to_owned()),
            Err(error) => Some(reason(&error)),
        }
    }

    /// Returns when the brokers have acknowledged every message.
    pub async fn send(self: &Arc<Self>, topic: &str, batch: &Batch, confirmed_at: Instant) -> SendResult<()> {
        let (_purge, mut deliveries) = (PurgeOnDrop(&self.producer), Vec::new());
        for (key, value) in batch.rows() {
            if confirmed_at.elapsed() > self.lease / 3 {
                return Err(SendError::Output(failure(
                    "this process was frozen, so its rows may be outdated",
                )));
            }
            let record = FutureRecord { payload: value, ..FutureRecord::to(topic).key(key) };
            match self.producer.send_result(record) {
                Ok(delivery) => deliveries.push(delivery),
                Err((error, _)) => {
                    return Err(self.or_lost(topic, not_sent(topic, &error, key, value)).await);
                }
            }
        }
        let mut failed = Vec::new();
        for delivery in deliveries {
            failed.extend(delivery.await.map_err(|_| failure("the Kafka client has stopped"))?.err());
        }
        // A broker refuses all the messages that came together with one that is too large.
        let largest = failed
            .iter()
            .max_by_key(|(error, message)| (is_too_large(error), message.payload().map(<[u8]>::len)));
        let Some((error, message)) = largest else { return Ok(()) };
        Err(self
            .or_lost(topic, not_sent(topic, error, message.key().unwrap_or_default(), message.payload()))
            .await)
    }

    /// Reads the messages that the topic has now. It joins no group.
    pub async fn read(self: &Arc<Self>, topic: &str, out: mpsc::Sender<Batch>) -> SendResult<()> {
        let (ends, topic) = (self.ends(topic).await?.unwrap_or_default(), topic.to_owned());
        self.blocking(move |this| this.read_until(&topic, ends, &out)).await
    }

    fn read_until(
        &self,
        topic: &str,
        mut ends: HashMap<i32, i64>,
        out: &mpsc::Sender<Batch>,
    ) -> SendResult<()> {
        let failed = |why: &str| {
            failure(format!("cannot read the topic {topic}: {why}. The login needs the right to read it"))
        };
        let consumer: BaseConsumer<_> = config(&self.settings, &FOR_CONSUMER)
            .create_with_context(LastError::default())
            .map_err(not_started)?;
        let mut partitions = TopicPartitionList::new();
        let added =
            ends.keys().try_for_each(|id| partitions.add_partition_offset(topic, *id, Offset::Beginning));
        added.and_then(|()| consumer.assign(&partitions)).map_err(|error| failed(&reason(&error)))?;
        let (mut batch, mut read_at, mut last_error) =
            (Batch::default(), Instant::now(), NO_ANSWER.to_owned());
        while !ends.is_empty() && !out.is_closed() {
            match consumer.poll(POLL) {
                Some(Ok(message)) => {
                    let (Some(key), true) =
                        (message.key(), message.payload().is_none_or(message::is_from_pritok))
                    else {
                        let advice = "Delete the topic, or use another `topic_prefix`";
                        return Err(failure(format!(
                            "the topic {topic} has messages that Pritok did not send. {advice}"
                        ))
                        .into());
                    };
                    batch.add(key, message.payload());
                    ends.retain(|id, end| *id != message.partition() || message.offset() + 1 < *end);
                    read_at = Instant::now();
                }
                Some(Err(KafkaError::PartitionEOF(id))) => drop(ends.remove(&id)),
                Some(Err(error)) if error.rdkafka_error_code() == Some(Code::TopicAuthorizationFailed) => {
                    return Err(failed(&reason(&error)).into());
                }
                Some(Err(error)) => last_error = reason(&error),
                None => {}
            }
            if read_at.elapsed() > self.timeout {
                return Err(failed(&last_error).into());
            }
            if batch.size() >= BATCH_BYTES || ends.is_empty() {
                let _ = out.blocking_send(std::mem::take(&mut batch));
                read_at = Instant::now();
            }
        }
        Ok(())
    }
}

fn is_too_large(error: &KafkaError) -> bool {
    matches!(error.rdkafka_error_code(), Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge))
}

fn not_sent(topic: &str, error: &KafkaError, key: &[u8], value: Option<&[u8]>) -> SendError {
    SendError::Table(failure(if is_too_large(error) {
        format!(
            "the row {} has {} bytes, which is too large for Kafka. Raise max.message.bytes of the topic {topic} and \
             message.max.bytes in [output.properties], or send a mart without the large column",
            String::from_utf8_lossy(key),
            key.len() + value.map_or(0, <[u8]>::len)
        )
    } else {
        format!(
            "Kafka did not store the messages for {topic}: {}. Check the brokers, and that the login may write to the topic",
            reason(error)
        )
    }))
}
