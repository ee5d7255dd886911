//! A real cluster of two shards with two replicas each. Debian's ClickHouse has no type for a time with a fraction of
//! a second, which every replicated table needs. So a mart is sent.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use onec_sim::{Record, guid, presets};
use pritok_e2e::{ClickHouseClient, Running, Site, eventually, free_port, program, skip};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{clickhouse_output, compare_clickhouse};

const ZOOKEEPER: &str = "/usr/share/java/zookeeper.jar";
const ITEMS: &str = r#"SELECT "Ref_Key" AS id, "Description" AS name, "Code"::numeric * 0.001 AS amount
                       FROM "Catalog_Nomenklatura" WHERE NOT is_deleted_or_empty"#;

struct Cluster {
    nodes: Vec<Running>,
    clients: Vec<ClickHouseClient>,
    _zookeeper: Running,
    folder: TempDir,
    program: PathBuf,
}

impl Cluster {
    async fn start(site: &Site) -> Option<Self> {
        let (java, program) = (program("java")?, program("clickhouse-server")?);
        if !Path::new(ZOOKEEPER).exists() {
            skip("ZooKeeper is not installed");
            return None;
        }
        let (folder, keeper_port) = (tempfile::tempdir().unwrap(), free_port());
        let dir = folder.path().display().to_string();
        let keeper = format!(
            "dataDir={dir}/zoo\nclientPort={keeper_port}\nclientPortAddress=127.0.0.1\nadmin.enableServer=false\nforceSync=no"
        );
        fs::write(format!("{dir}/zoo.cfg"), keeper).unwrap();
        let main = ["-Xmx128m", "-cp", ZOOKEEPER, "org.apache.zookeeper.server.ZooKeeperServerMain"];
        let zookeeper = site.pritok.spawn(Command::new(java).args(main).arg(format!("{dir}/zoo.cfg")));
        // It listens before it serves.
        eventually(async || match zookeeper_state(keeper_port).await {
            Ok(state) if state.contains("Mode: standalone") => Ok(()),
            state => Err(format!("ZooKeeper: {state:?}")),
        })
        .await;

        let ports = [(); 4].map(|()| [(); 3].map(|()| free_port()));
        let (user, password) = (ClickHouseClient::USER, ClickHouseClient::PASSWORD);
        let replica = |at: usize| {
            format!(
                "<replica><host>127.0.0.1</host><port>{}</port><user>{user}</user><password>{password}</password></replica>",
                ports[at][1]
            )
        };
        let shards = [0, 2].map(|at| {
            format!(
                "<shard><internal_replication>true</internal_replication>{}{}</shard>",
                replica(at),
                replica(at + 1)
            )
        });
        let users = format!(
            "<yandex><profiles><default><load_balancing>in_order</load_balancing></default></profiles><quotas><default/></quotas>
             <users><{user}><password>{password}</password><networks><ip>127.0.0.1</ip></networks><profile>default</profile><quota>default</quota></{user}></users></yandex>"
        );
        fs::write(format!("{dir}/users.xml"), users).unwrap();
        for (at, [http, tcp, between]) in ports.iter().enumerate() {
            let settings = format!(
                "<yandex><listen_host>127.0.0.1</listen_host><http_port>{http}</http_port><tcp_port>{tcp}</tcp_port>
                 <interserver_http_host>127.0.0.1</interserver_http_host><interserver_http_port>{between}</interserver_http_port>
                 <path>{dir}/data{at}/</path><mark_cache_size>67108864</mark_cache_size><users_config>{dir}/users.xml</users_config>
                 <logger><level>warning</level><console>1</console></logger>
                 <zookeeper><node><host>127.0.0.1</host><port>{keeper_port}</port></node><session_timeout_ms>6000</session_timeout_ms></zookeeper>
                 <distributed_ddl><path>/clickhouse/ddl</path></distributed_ddl><macros><shard>{}</shard><replica>{at}</replica></macros>
                 <remote_servers><main>{}</main></remote_servers></yandex>",
                at / 2,
                shards.concat()
            );
            fs::write(format!("{dir}/node{at}.xml"), settings).unwrap();
        }
        let clients =
            ports.map(|[http, ..]| ClickHouseClient { address: format!("127.0.0.1:{http}") }).into();
        let mut cluster = Self { nodes: Vec::new(), clients, _zookeeper: zookeeper, folder, program };
        for at in 0..ports.len() {
            cluster.nodes.push(cluster.start_node(site, at).await);
        }
        Some(cluster)
    }

    async fn start_node(&self, site: &Site, at: usize) -> Running {
        let settings = format!("--config-file={}/node{at}.xml", self.folder.path().display());
        let node = site.pritok.spawn(Command::new(&self.program).arg(settings).current_dir(&self.folder));
        eventually(async || self.clients[at].try_text("SELECT 1").await).await;
        node
    }
}

async fn zookeeper_state(port: u16) -> std::io::Result<String> {
    let (mut stream, mut state) = (TcpStream::connect(("127.0.0.1", port)).await?, String::new());
    stream.write_all(b"srvr").await?;
    tokio::time::timeout(std::time::Duration::from_secs(2), stream.read_to_string(&mut state)).await??;
    Ok(state)
}

#[tokio::test]
async fn rows_are_sharded_by_key_and_survive_a_replica_that_is_killed_in_an_insert() {
    let site = Site::trade().await;
    let Some(mut cluster) = Cluster::start(&site).await else { return };
    let first = cluster.clients[0].clone();
    let output = clickhouse_output(&first.address, "tables = 'Items'\ncluster = 'main'");
    for (wrong, message) in
        [(ClickHouseClient::PASSWORD, "refused the login"), ("main", "has no cluster other")]
    {
        site.pritok.write_config(&output.replace(wrong, "other"));
        site.pritok.run(&["doctor", "--only", "outputs"]).await.exited(1).printed(message);
    }
    site.pritok.write_config(&output);
    site.pritok.write_mart("Items", ITEMS);
    (1..=400).for_each(|number| site.put_product(number, "old"));
    let daemon = site.pritok.start(&[]);
    eventually(async || compare_clickhouse(&first, &site.db, "Items").await).await;
    let shard =
        first.text("SELECT name FROM system.tables WHERE engine = 'ReplicatedReplacingMergeTree'").await;
    for client in [&cluster.clients[0], &cluster.clients[2]] {
        let rows: u32 = client.text(&format!("SELECT count() FROM dwh.{shard}")).await.parse().unwrap();
        assert!((150..250).contains(&rows), "{rows} rows in one shard");
    }

    // The insert hangs on the frozen replica, so the kill comes in its middle.
    site.pritok.ok(&["wait"]).await;
    cluster.nodes[2].signal("STOP");
    (1..=300).for_each(|number| site.put_product(number, "new"));
    site.onec.delete(presets::PRODUCTS, &Record::object(&guid(400)));
    let inserts = "SELECT count() FROM system.processes WHERE query LIKE 'INSERT%' AND elapsed > 0.5";
    eventually(
        async || if first.text(inserts).await == "0" { Err("no insert hangs".to_owned()) } else { Ok(()) },
    )
    .await;
    cluster.nodes[2].signal("KILL");
    site.wait_until_drained().await;
    site.pritok.ok(&["wait"]).await;
    cluster.nodes[2] = cluster.start_node(&site, 2).await;
    for client in &cluster.clients {
        eventually(async || compare_clickhouse(client, &site.db, "Items").await).await;
    }
    site.pritok.ok(&["verify", "--output", "reports"]).await.printed("equal (399 rows read)");
    daemon.stop().await;
}
