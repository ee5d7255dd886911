//! A stand-in for Kafka: librdkafka's mock broker, behind a front that adds TLS, a SASL login and creating topics.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use openssl::ssl::SslContext;
use pritok_e2e::{Relay, program};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::network::front;

pub const PASSWORD: &str = "kafka-secret";

// The keys of requests in Kafka's protocol.
const METADATA: i16 = 3;
const FIND_COORDINATOR: i16 = 10;
const SASL_HANDSHAKE: i16 = 17;
const API_VERSIONS: i16 = 18;
const CREATE_TOPICS: i16 = 19;
const SASL_AUTHENTICATE: i16 = 36;

pub struct Broker {
    pub mock: MockCluster<'static, DefaultProducerContext>,
    /// Its `url` is the address for Pritok.
    pub relay: Relay,
    front: Arc<Front>,
    kcat: PathBuf,
}

#[derive(Default)]
struct Front {
    mock: String,
    /// Clients must come back to this address, and not to the mock's own.
    public: OnceLock<String>,
    needs_login: bool,
    /// The topics that were created with compaction.
    compacted: Mutex<Vec<String>>,
}

impl Broker {
    /// `None` after reporting a skip.
    pub async fn start() -> Option<Self> {
        Self::with_tls(None).await
    }

    /// With TLS, it also wants the login `etl`.
    pub async fn with_tls(tls: Option<SslContext>) -> Option<Self> {
        let (kcat, mock) = (program("kcat")?, MockCluster::new(1).unwrap());
        let front = Arc::new(Front {
            mock: mock.bootstrap_servers(),
            needs_login: tls.is_some(),
            ..Front::default()
        });
        let served = front.clone();
        let mut address = front::serve(move |client| served.clone().answer(client)).await;
        if let Some(context) = tls {
            address = front::address(&front::tls(&format!("http://{address}"), context).await).to_owned();
        }
        let relay = Relay::to_address(&address).await;
        front.public.set(relay.url.clone()).unwrap();
        Some(Self { mock, relay, front, kcat })
    }

    pub fn compacted_topics(&self) -> Vec<String> {
        self.front.compacted.lock().unwrap().clone()
    }

    /// Read by kcat, a separate program with its own build of the client. A tombstone has no value.
    pub async fn messages(&self, topic: &str) -> Vec<(String, Option<String>)> {
        let mut kcat = Command::new(&self.kcat);
        kcat.args(["-b", &self.front.mock, "-t", topic, "-C", "-e", "-q", "-Z", "-f", "%k\t%s\n"]);
        let printed = kcat
            .args(["-X", "fetch.wait.max.ms=5", "-X", "allow.auto.create.topics=false"])
            .output()
            .await
            .unwrap();
        let message = |line: &str| {
            let (key, value) = line.split_once('\t').unwrap();
            (key.to_owned(), (value != "NULL").then(|| value.to_owned()))
        };
        String::from_utf8(printed.stdout).unwrap().lines().map(message).collect()
    }

    /// The last value of each key, as compaction leaves it. The versions of a key must never go back.
    pub async fn compacted(&self, topic: &str) -> BTreeMap<String, String> {
        let (mut rows, mut versions) = (BTreeMap::new(), BTreeMap::new());
        for (key, value) in self.messages(topic).await {
            let Some(value) = value else {
                rows.remove(&key);
                continue;
            };
            let version = value.parse::<serde_json::Value>().unwrap()["pritok_version"].as_i64().unwrap();
            assert!(
                versions.insert(key.clone(), version) <= Some(version),
                "{key} of {topic} went back to {value}"
            );
            rows.insert(key, value);
        }
        rows
    }

    pub async fn produce(&self, topic: &str, key: &str, value: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{key}\t{value}\n")).unwrap();
        let mut kcat = Command::new(&self.kcat);
        kcat.args([
            "-b",
            &self.front.mock,
            "-t",
            topic,
            "-P",
            "-K",
            "\t",
            "-X",
            "partitioner=murmur2_random",
            "-l",
        ]);
        assert!(kcat.arg(file.path()).status().await.unwrap().success());
    }
}

async fn read_frame(from: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; from.read_u32().await? as usize];
    from.read_exact(&mut frame).await.map(|_| frame)
}

async fn write_frame(to: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    to.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).await
}

async fn exchange(mock: &mut TcpStream, request: &[u8]) -> io::Result<Vec<u8>> {
    write_frame(mock, request).await?;
    read_frame(mock).await
}

fn short(bytes: &[u8]) -> i16 {
    i16::from_be_bytes([bytes[0], bytes[1]])
}

/// The host and the port, as they follow each other in a reply.
fn endpoint(address: &str) -> Vec<u8> {
    let (host, port) = address.split_once(':').unwrap();
    [host.as_bytes(), &port.parse::<i32>().unwrap().to_be_bytes()].concat()
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}

impl Front {
    async fn answer(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let (mut mock, mut has_login) = (TcpStream::connect(&self.mock).await?, !self.needs_login);
        client.set_nodelay(true)?;
        loop {
            let request = read_frame(&mut client).await?;
            let (id, body) = (&request[4..8], &request[10 + short(&request[8..]).max(0) as usize..]);
            let reply = match short(&request) {
                API_VERSIONS => with_more_apis(exchange(&mut mock, &request).await?),
                SASL_HANDSHAKE => [id, b"\0\0\0\0\0\x01\0\x05PLAIN"].concat(),
                SASL_AUTHENTICATE => {
                    has_login = body.ends_with(format!("\0etl\0{PASSWORD}").as_bytes());
                    let outcome: &[u8] =
                        if has_login { b"\0\0\xff\xff" } else { b"\0\x3a\0\x0ewrong password" };
                    [id, outcome, &[0; 4]].concat()
                }
                _ if !has_login => return Ok(()),
                CREATE_TOPICS => {
                    // The number of topics, which is one, and its name.
                    let topics = &body[..6 + short(&body[4..]) as usize];
                    if find(body, b"cleanup.policy\0\x07compact").is_some() {
                        self.compacted
                            .lock()
                            .unwrap()
                            .push(String::from_utf8_lossy(&topics[6..]).into_owned());
                    }
                    // The oldest form of a request for metadata makes the mock create the topic.
                    exchange(&mut mock, &[&METADATA.to_be_bytes()[..], &[0; 8], topics].concat()).await?;
                    [id, &[0; 4], topics, b"\0\0\xff\xff"].concat()
                }
                METADATA | FIND_COORDINATOR => self.with_public_address(exchange(&mut mock, &request).await?),
                _ => exchange(&mut mock, &request).await?,
            };
            write_frame(&mut client, &reply).await?;
        }
    }

    /// It also makes the only broker the controller, whose number follows the name of the cluster.
    fn with_public_address(&self, mut reply: Vec<u8>) -> Vec<u8> {
        let (own, public) = (endpoint(&self.mock), endpoint(self.public.get().unwrap()));
        if let Some(at) = find(&reply, &own) {
            reply.splice(at..at + own.len(), public);
        }
        if let Some(at) = find(&reply, b"mockCluster") {
            let end = at + reply[at..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
            reply[end..end + 4].copy_from_slice(&1i32.to_be_bytes());
        }
        reply
    }
}

/// The mock refuses the newer form of the request, so a successful reply has the old one.
fn with_more_apis(mut reply: Vec<u8>) -> Vec<u8> {
    if short(&reply[4..]) == 0 {
        let more = [[SASL_HANDSHAKE, 0, 1], [CREATE_TOPICS, 0, 4], [SASL_AUTHENTICATE, 0, 0]];
        reply[9] += more.len() as u8;
        reply.splice(10..10, more.into_iter().flatten().flat_map(i16::to_be_bytes));
    }
    reply
}
