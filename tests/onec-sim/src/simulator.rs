//! The handle through which a test drives the simulator.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpSocket;

use crate::base::Base;
use crate::behaviour::{Behaviour, Options};
use crate::config::{Config, Plan};
use crate::exchange::NodeState;
use crate::fault::{Fault, Faults};
use crate::generate;
use crate::node::Node;
use crate::object::Object;
use crate::reading::Restriction;
use crate::reading::{VirtualRow, virtual_tables};
use crate::record::Record;
use crate::replay::Recordings;
use crate::request::{LoggedRequest, ROOT_PATH, RequestKind};
use crate::server::{Server, bind};
use crate::snapshot::Snapshot;
use crate::state::{Lock, Shared};
use crate::tls::Tls;

/// A running 1C. Clones are cheap and drive the same one; it stops when the last is dropped.
#[derive(Clone)]
pub struct Simulator {
    shared: Arc<Shared>,
    endpoint: Arc<Endpoint>,
}

struct Endpoint {
    address: SocketAddr,
    tls: Option<Tls>,
    server: Lock<Option<Server>>,
    /// Bound but not listening: it refuses connections, yet the port is not handed out to others.
    reserved: Lock<Option<TcpSocket>>,
}

/// Starting and stopping.
impl Simulator {
    /// Serves an empty base of this configuration on a free port of 127.0.0.1.
    pub async fn start(config: Config) -> Self {
        Self::start_with(config, Options::default()).await.expect("a loopback port is free")
    }

    /// Serves an empty base of this configuration.
    pub async fn start_with(config: Config, options: Options) -> io::Result<Self> {
        Self::launch(config, None, options)
    }

    /// Serves `metadata.xml` of `folder`, and `package-N-*.xml` as the reply to message N.
    pub async fn replay(folder: impl AsRef<Path>, options: Options) -> io::Result<Self> {
        let recordings = Recordings::open(folder.as_ref())?;
        Self::launch(Config::new().plan(Plan::new(&recordings.plan)), Some(recordings), options)
    }

    fn launch(config: Config, recordings: Option<Recordings>, options: Options) -> io::Result<Self> {
        let socket = bind(options.listen)?;
        let address = socket.local_addr()?;
        let tls = options.tls.then(|| Tls::generate(address.ip())).transpose().map_err(io::Error::other)?;
        let shared = Shared {
            root: format!("{}://{address}{ROOT_PATH}", if options.tls { "https" } else { "http" }),
            base: Lock::new(Base::new(config, &options.node)),
            traffic: Lock::default(),
            reader: Lock::default(),
            before_page: Lock::default(),
            behaviour: Lock::new(options.behaviour),
            recordings: recordings.map(Lock::new),
        };
        let endpoint = Endpoint { address, tls, server: Lock::default(), reserved: Lock::new(Some(socket)) };
        let simulator = Self { shared: Arc::new(shared), endpoint: Arc::new(endpoint) };
        simulator.listen()?;
        Ok(simulator)
    }

    fn listen(&self) -> io::Result<()> {
        if let Some(socket) = self.endpoint.reserved.lock().take() {
            let tls = self.endpoint.tls.as_ref().map(|tls| tls.acceptor.clone());
            *self.endpoint.server.lock() = Some(Server::start(socket, tls, self.shared.clone())?);
        }
        Ok(())
    }

    /// Closes every connection and refuses new ones. The data stays.
    pub async fn stop(&self) {
        let server = self.endpoint.server.lock().take();
        if let Some(server) = server {
            server.stop().await;
            // A process that another test is starting holds a copy of the listening socket for a moment.
            let start = std::time::Instant::now();
            let socket = loop {
                match bind(self.endpoint.address) {
                    Err(_) if start.elapsed().as_secs() < 30 => {
                        tokio::time::sleep(std::time::Duration::from_millis(5)).await
                    }
                    bound => break bound.expect("the port was freed"),
                }
            };
            *self.endpoint.reserved.lock() = Some(socket);
        }
    }

    /// Listens again on the same port.
    pub async fn resume(&self) {
        self.listen().expect("the port was kept");
    }

    /// The OData root, without a trailing slash.
    pub fn url(&self) -> &str {
        &self.shared.root
    }

    /// The certificate of the authority to trust, when serving HTTPS.
    pub fn ca_pem(&self) -> Option<&str> {
        self.endpoint.tls.as_ref().map(|tls| tls.ca_pem.as_str())
    }
}

/// Configuration and behaviour.
impl Simulator {
    /// Changes the configuration. Data stays, and no change is registered.
    pub fn reconfigure(&self, change: impl FnOnce(Config) -> Config) {
        let mut base = self.shared.base.lock();
        let config = change(base.config.clone());
        base.reconfigure(config);
    }

    /// Changes one object of the configuration.
    pub fn alter(&self, object: &str, change: impl FnOnce(Object) -> Object) {
        self.reconfigure(|config| config.alter(object, change));
    }

    /// Changes the behaviour.
    pub fn tune(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.shared.behaviour.lock());
    }

    /// In a replay, answers messages above `last` with an empty feed. At first all are released.
    pub fn release_packages(&self, last: u64) {
        self.shared.recordings.as_ref().expect("only a replay has recorded packages").lock().released = last;
    }
}

/// Data. An `identity` is any record that holds the entry's key.
impl Simulator {
    /// Stores an entry whole, with a new `DataVersion`, and registers the change.
    pub fn write(&self, object: &str, record: Record) {
        self.shared.base.lock().write(object, record, true);
    }

    /// Stores several entries in one transaction: no request sees only some of them.
    pub fn write_all<'a>(&self, entries: impl IntoIterator<Item = (&'a str, Record)>) {
        let entries: Vec<_> = entries.into_iter().collect();
        let mut base = self.shared.base.lock();
        entries.into_iter().for_each(|(object, record)| base.write(object, record, true));
    }

    /// Stores an entry that no package will bring, like one older than the node.
    pub fn write_unregistered(&self, object: &str, record: Record) {
        self.shared.base.lock().write(object, record, false);
    }

    /// The stored entry, if there is one.
    pub fn read(&self, object: &str, identity: &Record) -> Option<Record> {
        let base = self.shared.base.lock();
        let table = base.table(object);
        table.entries.get(&table.layout.key_of(identity)).map(|record| Record::clone(record))
    }

    /// Rewrites the entry with this `Ref_Key`. A `change` that changes nothing still registers the entry.
    pub fn edit(&self, object: &str, guid: &str, change: impl FnOnce(Record) -> Record) {
        let record =
            self.read(object, &Record::object(guid)).unwrap_or_else(|| panic!("{object} has no {guid}"));
        self.write(object, change(record));
    }

    /// Deletes an entry physically, and registers that. A record set is emptied.
    pub fn delete(&self, object: &str, identity: &Record) {
        self.shared.base.lock().delete(object, identity, true);
    }

    /// Deletes an entry without telling any node.
    pub fn delete_unregistered(&self, object: &str, identity: &Record) {
        self.shared.base.lock().delete(object, identity, false);
    }

    /// What 1C computes for a function such as `Balance`. `moments` are its arguments, such as `Period`.
    pub fn virtual_table(&self, register: &str, function: &str, moments: &[(&str, &str)]) -> Vec<VirtualRow> {
        let (base, moments) = (self.shared.base.lock(), moments.iter().copied().collect());
        let rows = virtual_tables::rows(&base, base.table(register), function, &moments, &|_| true);
        rows.unwrap_or_else(|_| panic!("{register} has no {function} with {moments:?}"))
    }

    /// The full names of all objects, sorted.
    pub fn objects(&self) -> Vec<String> {
        self.shared.base.lock().tables.keys().cloned().collect()
    }

    /// Makes up entry `number` of any object, and stores nothing. Each `version` has the same key and
    /// other values. An object that can have only one entry gives that one for any number.
    pub fn generate(&self, object: &str, number: u64, version: u64) -> Record {
        generate::entry(self.shared.base.lock().table(object), number, version)
    }

    /// Stores the generated entries from 0 to `count`, which no package will bring.
    pub fn fill(&self, object: &str, count: u64) {
        (0..count).for_each(|number| self.write_unregistered(object, self.generate(object, number, 0)));
    }

    /// All current data.
    pub fn snapshot(&self) -> Snapshot {
        self.shared.base.lock().snapshot()
    }
}

/// Nodes.
impl Simulator {
    /// The reader node of the first plan.
    pub fn node(&self) -> Node {
        self.find_node(|node| !node.own)
    }

    /// The first reader node of `plan`.
    pub fn node_of(&self, plan: &str) -> Node {
        self.find_node(|node| !node.own && node.plan == plan)
    }

    /// The node of `plan` that stands for the base itself, and cannot be read.
    pub fn own_node(&self, plan: &str) -> Node {
        self.find_node(|node| node.own && node.plan == plan)
    }

    /// Adds a reader node, on which later changes are registered.
    pub fn add_node(&self, plan: &str, code: &str) -> Node {
        let plan = self.own_node(plan).plan();
        Node { shared: self.shared.clone(), index: self.shared.base.lock().add_node(&plan, code, false) }
    }

    fn find_node(&self, wanted: impl Fn(&NodeState) -> bool) -> Node {
        let index = self.shared.base.lock().nodes.iter().position(wanted);
        Node { shared: self.shared.clone(), index: index.expect("the configuration has such a plan") }
    }
}

/// Reads of entity sets.
impl Simulator {
    /// Runs `hook` just before each page or virtual table is read, so that it can change data between them.
    /// It may use the simulator, but not to set another hook.
    pub fn before_page(&self, mut hook: impl FnMut(&Simulator, &LoggedRequest) + Send + 'static) {
        // Weak, or the simulator would keep itself running.
        let (shared, endpoint) = (Arc::downgrade(&self.shared), Arc::downgrade(&self.endpoint));
        *self.shared.before_page.lock() = Some(Box::new(move |request| {
            if let (Some(shared), Some(endpoint)) = (shared.upgrade(), endpoint.upgrade()) {
                hook(&Self { shared, endpoint }, request);
            }
        }));
    }

    /// Takes away the right to read those entries of `object` that `forbidden` picks. Packages still bring them.
    pub fn restrict(
        &self,
        object: &str,
        how: Restriction,
        forbidden: impl Fn(&Record) -> bool + Send + 'static,
    ) {
        self.shared.base.lock().config.expect(object);
        self.shared.reader.lock().restrict(object, how, Box::new(forbidden));
    }

    /// Gives all rights back.
    pub fn lift_restrictions(&self) {
        self.shared.reader.lock().lift_restrictions();
    }

    /// The rows that a database with an index on date and one on key would have passed so far: `$skip`
    /// plus `$top` within the matching range, rows that an unindexed filter rejects on the way, and for
    /// record sets every row of every matching set.
    pub fn rows_scanned(&self) -> u64 {
        self.shared.reader.lock().rows_scanned
    }

    /// The most pages, key lookups and counts that were being answered at once.
    /// [`Behaviour::latency`] makes overlaps likely enough to see.
    pub fn peak_reads(&self) -> usize {
        self.shared.traffic.lock().reads.peak
    }

    /// The most requests of any kind that were being answered at once.
    pub fn peak_requests(&self) -> usize {
        self.shared.traffic.lock().requests.peak
    }

    /// Resets the count of scanned rows and both peaks.
    pub fn reset_meters(&self) {
        self.shared.reader.lock().rows_scanned = 0;
        let mut traffic = self.shared.traffic.lock();
        (traffic.reads.peak, traffic.requests.peak) = (traffic.reads.now, traffic.requests.now);
    }
}

/// Faults and traffic.
impl Simulator {
    /// Queues a fault for one request of this kind.
    pub fn fail_once(&self, kind: RequestKind, fault: Fault) {
        self.shared.traffic.lock().faults.queued.entry(kind).or_default().push_back(fault);
    }

    /// Sets the fault for every request of this kind that finds the queue empty.
    pub fn fail_always(&self, kind: RequestKind, fault: Fault) {
        self.shared.traffic.lock().faults.permanent.insert(kind, fault);
    }

    /// How many queued faults no request has met yet.
    pub fn faults_left(&self) -> usize {
        self.shared.traffic.lock().faults.queued.values().map(|queue| queue.len()).sum()
    }

    /// Removes all faults, queued and permanent.
    pub fn clear_faults(&self) {
        self.shared.traffic.lock().faults = Faults::default();
    }

    /// The requests so far, oldest first; at most the last 100,000.
    pub fn requests(&self) -> Vec<LoggedRequest> {
        self.shared.traffic.lock().log.iter().cloned().collect()
    }

    /// The requests of one kind.
    pub fn requests_of(&self, kind: RequestKind) -> Vec<LoggedRequest> {
        self.shared.traffic.lock().log.iter().filter(|request| request.kind == kind).cloned().collect()
    }

    /// Empties the log of requests.
    pub fn clear_requests(&self) {
        self.shared.traffic.lock().log.clear();
    }
}
