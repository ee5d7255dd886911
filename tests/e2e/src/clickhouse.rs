use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::{project_root, skip};

/// Sends statements to the HTTP interface of one server.
#[derive(Clone)]
pub struct ClickHouseClient {
    /// `host:port`.
    pub address: String,
}

/// ClickHouse's current engine, behind the imitation of HTTP in `tests/clickhouse`.
pub struct ClickHouse {
    pub client: ClickHouseClient,
    folder: TempDir,
    server: Child,
}

impl ClickHouseClient {
    pub const USER: &str = "etl";
    /// With the letters that break a URL.
    pub const PASSWORD: &str = "se/cr@t#42";

    pub async fn try_text(&self, sql: &str) -> Result<String, String> {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().expect("a client");
        let request =
            client.post(format!("http://{}/", self.address)).basic_auth(Self::USER, Some(Self::PASSWORD));
        let reply = request.body(sql.to_owned()).send().await.map_err(|error| error.to_string())?;
        let (is_success, text) =
            (reply.status().is_success(), reply.text().await.map_err(|error| error.to_string())?);
        if is_success { Ok(text.trim_end_matches('\n').to_owned()) } else { Err(text) }
    }

    /// Rows on lines, with `|` between their values.
    pub async fn text(&self, sql: &str) -> String {
        self.try_text(sql).await.unwrap_or_else(|error| panic!("{error}\nin: {sql}")).replace('\t', "|")
    }
}

impl ClickHouse {
    /// `None` after reporting a skip.
    pub async fn start() -> Option<Self> {
        if !project_root().join("target/toolchains/chdb/installed").exists() {
            skip("chDB is not installed: run `scripts/setup outputs`");
            return None;
        }
        let folder = tempfile::tempdir().expect("a temporary folder");
        let (server, address) = serve(&folder, "0").await;
        Some(Self { client: ClickHouseClient { address }, folder, server })
    }

    /// It keeps its files and its port.
    pub async fn kill_and_start(&mut self) {
        self.server.kill().await.expect("a running server");
        (self.server, _) = serve(&self.folder, self.client.address.trim_start_matches("127.0.0.1:")).await;
    }
}

async fn serve(folder: &TempDir, port: &str) -> (Child, String) {
    let mut python = Command::new(project_root().join("target/toolchains/chdb/bin/python"));
    let login = format!("{}:{}", ClickHouseClient::USER, ClickHouseClient::PASSWORD);
    python.arg(project_root().join("tests/clickhouse/server.py")).arg(folder.path()).args([port, &login]);
    python.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut server = python.kill_on_drop(true).spawn().expect("Python");
    let port = BufReader::new(server.stdout.take().expect("a pipe")).lines().next_line().await;
    (
        server,
        format!("127.0.0.1:{}", port.ok().flatten().expect("tests/clickhouse/server.py prints its port")),
    )
}
