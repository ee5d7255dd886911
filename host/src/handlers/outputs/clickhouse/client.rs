//! ClickHouse's HTTP interface.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::types::DateRange;
use crate::config::ClickHouseSettings;
use crate::error::Result;
use crate::handlers::outputs::receiver::{SendError, SendResult};
use crate::handlers::{client, failure};
use crate::model::excerpt;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than the time after which ClickHouse closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const LARGEST_REPLY: usize = 16 << 20;
const ERROR_LETTERS: usize = 600;
const FRAME_BYTES: usize = 1 << 20;
const LZ4: u8 = 0x82;

/// With these, a successful insert is stored, a replica that is down holds up a statement only briefly, and an old copy
/// of any size can be dropped.
const FOR_QUERIES: [(&str, &str); 5] = [
    ("max_table_size_to_drop", "0"),
    ("async_insert", "0"),
    ("insert_distributed_sync", "1"),
    ("skip_unavailable_shards", "0"),
    ("distributed_ddl_task_timeout", "10"),
];
/// Without these, a power failure loses rows that were acknowledged.
const FOR_TABLES: [(&str, &str); 2] = [("fsync_after_insert", "1"), ("fsync_part_directory", "1")];

const UNKNOWN_TABLE_OR_DATABASE: [u32; 2] = [60, 81];
const LOGIN_REFUSED: [u32; 5] = [192, 193, 194, 195, 516];

type SettingList = Vec<(&'static str, &'static str)>;

/// Those of Pritok's settings that the server has, and lets the login change.
#[derive(Default)]
pub struct ServerSettings {
    for_queries: SettingList,
    pub for_tables: SettingList,
}

#[derive(Default)]
struct Known {
    settings: Option<Arc<ServerSettings>>,
    dates: Option<DateRange>,
}

pub struct Client {
    http: reqwest::Client,
    settings: ClickHouseSettings,
    host: String,
    known: Mutex<Known>,
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'"))
}

pub fn ident(name: &str) -> String {
    format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
}

impl Client {
    pub fn new(settings: &ClickHouseSettings, timeout: Duration, ca_file: Option<&Path>) -> Result<Self> {
        let builder = reqwest::Client::builder().redirect(Policy::none()).pool_idle_timeout(IDLE_TIMEOUT);
        Ok(Self {
            http: client::build(builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(timeout), ca_file)?,
            host: format!("ClickHouse at {}", client::host_and_port(&settings.address.url)),
            settings: settings.clone(),
            known: Mutex::default(),
        })
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn forget(&self) {
        *self.known() = Known::default();
    }

    pub async fn server_settings(&self) -> SendResult<Arc<ServerSettings>> {
        if let Some(settings) = self.known().settings.clone() {
            return Ok(settings);
        }
        let settings = ServerSettings {
            for_queries: self.changeable("settings", &FOR_QUERIES).await?,
            for_tables: self.changeable("merge_tree_settings", &FOR_TABLES).await?,
        };
        Ok(self.known().settings.insert(Arc::new(settings)).clone())
    }

    async fn changeable(
        &self,
        table: &str,
        wanted: &[(&'static str, &'static str)],
    ) -> SendResult<SettingList> {
        #[derive(Deserialize)]
        struct Row {
            name: String,
            #[serde(default)]
            readonly: u8,
        }
        let names = Vec::from_iter(wanted.iter().map(|(name, _)| literal(name))).join(", ");
        let rows = self.rows::<Row>(&format!("SELECT * FROM system.{table} WHERE name IN ({names})")).await;
        // No table can be sent to a server that fails here.
        let rows = rows.map_err(|error| SendError::Output(failure(error.to_string())))?;
        let is_changeable = |name: &str| rows.iter().any(|row| row.name == name && row.readonly == 0);
        Ok(wanted.iter().copied().filter(|(name, _)| is_changeable(name)).collect())
    }

    /// Versions differ in the years that they keep. They change any other year without an error.
    pub async fn date_range(&self) -> SendResult<DateRange> {
        if let Some(dates) = self.known().dates {
            return Ok(dates);
        }
        let query = "SELECT toString(toDate32('0002-01-01')) = '0002-01-01' AS has_all_dates,
                            toString(toDateTime64('0002-01-01 00:00:00', 6, 'UTC')) LIKE '0002-%' AS has_all_times";
        let dates = self.rows(query).await?.pop().unwrap_or_default();
        Ok(*self.known().dates.insert(dates))
    }

    pub async fn rows<T: DeserializeOwned>(&self, query: &str) -> SendResult<Vec<T>> {
        let body =
            self.body(self.post(&[], format!("{query} FORMAT JSONEachRow").into_bytes()).await?).await?;
        let rows = serde_json::Deserializer::from_slice(&body).into_iter().collect::<Result<_, _>>();
        rows.map_err(|_| self.unexpected(&body))
    }

    pub async fn execute(&self, statement: &str) -> SendResult<()> {
        self.body(self.post(&[("wait_end_of_query", "1")], statement.into()).await?).await.map(drop)
    }

    pub async fn select(&self, query: &str) -> SendResult<Response> {
        self.post(&[], query.into()).await
    }

    /// The statement goes in the body, since with many columns it is too long for a URL.
    pub async fn insert(&self, statement: String, rows: Vec<u8>) -> SendResult<()> {
        let mut body = Vec::new();
        for frame in [format!("{statement}\n").as_bytes()].into_iter().chain(rows.chunks(FRAME_BYTES)) {
            compress(frame, &mut body);
        }
        drop(rows);
        let reply =
            self.body(self.post(&[("decompress", "1"), ("wait_end_of_query", "1")], body).await?).await?;
        if reply.is_empty() { Ok(()) } else { Err(self.unexpected(&reply)) }
    }

    async fn post(&self, parameters: &[(&str, &str)], body: Vec<u8>) -> SendResult<Response> {
        let (address, known) = (&self.settings.address, self.known().settings.clone().unwrap_or_default());
        let mut url = address.url.clone();
        for (name, value) in parameters.iter().chain(&known.for_queries) {
            url.query_pairs_mut().append_pair(name, value);
        }
        let mut request = self.http.post(url).body(body);
        if let Some((user, password)) = &address.login {
            request = request.basic_auth(user, Some(password));
        }
        let reply = request.send().await.map_err(|error| self.failed(error))?;
        let code = reply
            .headers()
            .get("X-ClickHouse-Exception-Code")
            .and_then(|code| code.to_str().ok()?.parse().ok());
        match reply.status() {
            StatusCode::OK => Ok(reply),
            status => Err(self.refusal(status, code, &reply_text(&self.body(reply).await?))),
        }
    }

    async fn body(&self, mut reply: Response) -> SendResult<Vec<u8>> {
        let body = client::read_body(&mut reply, LARGEST_REPLY).await.map_err(|error| self.failed(error))?;
        body.ok_or_else(|| self.unexpected(b"a very large reply"))
    }

    pub fn failed(&self, error: reqwest::Error) -> SendError {
        let (is_down, error) = (error.is_connect(), failure(client::explain(&self.host, error).1));
        if is_down { SendError::Output(error) } else { SendError::Table(error) }
    }

    fn unexpected(&self, body: &[u8]) -> SendError {
        let message = format!("{} sent an unexpected reply: {}. Check `url`", self.host, reply_text(body));
        SendError::Output(failure(message))
    }

    fn refusal(&self, status: StatusCode, code: Option<u32>, text: &str) -> SendError {
        let code = code.or_else(|| text.strip_prefix("Code: ")?.split([',', '.']).next()?.parse().ok());
        let host = &self.host;
        match code {
            Some(code) if LOGIN_REFUSED.contains(&code) => SendError::Output(failure(format!(
                "{host} refused the login: check the user and the password in `url`"
            ))),
            Some(code) if UNKNOWN_TABLE_OR_DATABASE.contains(&code) => {
                SendError::Lost(failure(format!("{host} answered: {text}")))
            }
            Some(_) => SendError::Table(failure(format!("{host} answered: {text}"))),
            None => SendError::Output(failure(format!(
                "{host} answered with HTTP {status}: {text}. Check that `url` has its HTTP port, such as 8123"
            ))),
        }
    }
}

fn reply_text(body: &[u8]) -> String {
    excerpt(&String::from_utf8_lossy(body), ERROR_LETTERS)
}

/// Adds one frame of ClickHouse's own compressed format: a checksum, the method, two sizes and the data.
fn compress(data: &[u8], out: &mut Vec<u8>) {
    let packed = lz4_flex::block::compress(data);
    let sizes = [packed.len() + 9, data.len()].map(|size| (size as u32).to_le_bytes());
    let frame = [&[LZ4][..], &sizes[0], &sizes[1], &packed].concat();
    out.extend_from_slice(&cityhash_rs::cityhash_102_128(&frame).rotate_right(64).to_le_bytes());
    out.extend_from_slice(&frame);
}
