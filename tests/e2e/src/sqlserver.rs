use tds_sim::{Options, PASSWORD, Simulator, Tls, USER};
use tiberius::{AuthMethod, Client, ColumnData, Config, EncryptionLevel};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

/// A new database on the simulator, or on the real server that `PRITOK_TEST_SQLSERVER` names by an
/// ADO.NET string. Its readers see row versions, so they pass over open transactions.
pub struct SqlServer {
    simulator: Option<Simulator>,
    config: Config,
    pub database: String,
    /// For the program.
    pub url: String,
}

/// A connection of the test's own.
pub struct Session(Client<Compat<TcpStream>>);

impl SqlServer {
    pub async fn start() -> Self {
        match std::env::var("PRITOK_TEST_SQLSERVER") {
            Ok(url) => Self::on(None, Config::from_ado_string(&url).expect("an ADO.NET string"), url).await,
            Err(_) => Self::simulated(Tls::Offered).await,
        }
    }

    /// For tests that need what only the simulator does.
    pub async fn simulated(tls: Tls) -> Self {
        let (simulator, mut config) = (Simulator::start(Options { tls, redirect: None }), Config::new());
        config.host("127.0.0.1");
        config.port(simulator.port());
        config.authentication(AuthMethod::sql_server(USER, PASSWORD));
        config.encryption(if tls == Tls::Strict {
            EncryptionLevel::Strict
        } else {
            EncryptionLevel::NotSupported
        });
        config.trust_cert();
        let url = format!(
            "Server=127.0.0.1,{};User Id={USER};Password='{PASSWORD}';TrustServerCertificate=true",
            simulator.port()
        );
        Self::on(Some(simulator), config, url).await
    }

    async fn on(simulator: Option<Simulator>, config: Config, url: String) -> Self {
        let database = format!("pritok_test_{}", uuid::Uuid::new_v4().simple());
        let mut server = Self {
            simulator,
            config,
            url: format!("{};Database={database}", url.trim_end_matches(';')),
            database,
        };
        let collation = if server.simulator.is_some() { "" } else { " COLLATE Cyrillic_General_CI_AS" };
        server.execute(&format!("CREATE DATABASE {}{collation}", server.database)).await;
        server.config.database(&server.database);
        server.set_row_versions(true).await;
        server
    }

    pub fn simulator(&self) -> &Simulator {
        self.simulator.as_ref().expect("a test that started the simulator")
    }

    pub async fn set_row_versions(&self, on: bool) {
        let on = if on { "ON" } else { "OFF" };
        self.execute(&format!(
            "ALTER DATABASE CURRENT SET READ_COMMITTED_SNAPSHOT {on} WITH ROLLBACK IMMEDIATE"
        ))
        .await;
    }

    pub async fn connect(&self) -> Session {
        let tcp = TcpStream::connect(self.config.get_addr()).await.expect("the test's SQL Server");
        tcp.set_nodelay(true).expect("a TCP socket");
        Session(Client::connect(self.config.clone(), tcp.compat_write()).await.expect("a login"))
    }

    pub async fn execute(&self, sql: &str) {
        self.connect().await.execute(sql).await;
    }

    /// Runs `sql` in a transaction that stays open.
    pub async fn begin(&self, sql: &str) -> Session {
        let mut session = self.connect().await;
        session.execute(&format!("BEGIN TRANSACTION; {sql}")).await;
        session
    }

    /// As [`crate::TestDatabase::rows`] gives them, for whole numbers and strings.
    pub async fn rows(&self, sql: &str) -> Vec<String> {
        self.connect().await.execute(sql).await
    }

    /// Closes the program's connections.
    pub async fn cut_connections(&self) {
        if let Some(simulator) = &self.simulator {
            return simulator.cut_connections();
        }
        let own = "SELECT CAST(session_id AS int) FROM sys.dm_exec_sessions WHERE program_name = 'pritok' AND database_id = DB_ID()";
        for session in self.rows(own).await {
            self.execute(&format!("BEGIN TRY KILL {session} END TRY BEGIN CATCH END CATCH")).await;
        }
    }
}

impl Session {
    /// A line with `GO` ends a batch. Gives the rows of the last.
    pub async fn execute(&mut self, sql: &str) -> Vec<String> {
        let mut rows = Vec::new();
        for batch in sql.split("\nGO\n") {
            let results = async { self.0.simple_query(batch).await?.into_results().await }.await;
            rows = results
                .unwrap_or_else(|error| panic!("{error}\nin: {batch}"))
                .into_iter()
                .flatten()
                .collect();
        }
        let text = |value| match value {
            ColumnData::I32(Some(number)) => number.to_string(),
            ColumnData::I64(Some(number)) => number.to_string(),
            ColumnData::String(Some(text)) => text.into_owned(),
            ColumnData::I32(None) | ColumnData::I64(None) | ColumnData::String(None) => "NULL".to_owned(),
            other => panic!("no text for {other:?}"),
        };
        rows.into_iter().map(|row| row.into_iter().map(text).collect::<Vec<_>>().join("|")).collect()
    }

    pub async fn commit(mut self) {
        self.execute("COMMIT").await;
    }

    pub async fn rollback(mut self) {
        self.execute("ROLLBACK").await;
    }
}
