//! Settings: how the simulator listens, and which of 1C's known variations it shows.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

/// The guid of the first plan's reader node, unless [`Options::node`] gives another.
pub const DEFAULT_NODE: &str = "a9bc23c5-3689-11f1-926c-0800270bc6cb";

/// What a 1C server says when one call passes its memory limit.
pub const CALL_MEMORY_LIMIT: &str = "Превышен максимальный расход памяти сервера за один вызов";

/// What is fixed at start.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where to listen. Default: a free port of 127.0.0.1.
    pub listen: SocketAddr,
    /// Serve HTTPS, with a certificate from a newly made authority.
    pub tls: bool,
    /// The guid of the first plan's reader node.
    pub node: String,
    /// The behaviour to start with.
    pub behaviour: Behaviour,
}

impl Default for Options {
    fn default() -> Self {
        let listen = (Ipv4Addr::LOCALHOST, 0).into();
        Self { listen, tls: false, node: DEFAULT_NODE.into(), behaviour: Behaviour::default() }
    }
}

/// Settings that [`Simulator::tune`](crate::Simulator::tune) can change at any time.
#[derive(Clone, Debug)]
pub struct Behaviour {
    /// The user and password to demand. Default: anyone is let in.
    pub credentials: Option<(String, String)>,
    /// A physical deletion arrives as `at:deleted-entry`; otherwise it never arrives. Default: on.
    pub deletions_arrive: bool,
    /// Packages carry independent information registers. Default: on.
    pub independent_registers_arrive: bool,
    /// A new message number also brings what earlier, unacknowledged ones held. Default: on.
    pub resend_unacknowledged: bool,
    /// `Recorder_Type` follows `RecordSet` in an entry. Default: on.
    pub recorder_type_last: bool,
    /// Nodes have a `ThisNode` property. Default: off.
    pub this_node: bool,
    /// The JSON node list starts with a byte order mark. Default: off.
    pub json_bom: bool,
    /// IIS stands in front: 411 for a POST without a length, 404 for a query over 2048 bytes and 400 for
    /// a path segment over 260 characters. A path with `?`, `+` or a control character is refused, and a
    /// `\` in it becomes `/`. Otherwise a request line over 8190 bytes gets Apache's 414. Default: off.
    pub iis: bool,
    /// The web server replaces the body of 1C's 404 with its own HTML. Default: off.
    pub html_404: bool,
    /// How long every request takes at least. Default: no time.
    pub latency: Duration,
    /// `$count` works; otherwise it gives 501. Default: on.
    pub count: bool,
    /// `$inlinecount=allpages` brings all rows, whatever `$skip` and `$top` say. Default: on.
    pub inline_count_ignores_paging: bool,
    /// Rows with equal `$orderby` values are shuffled for each request, from this seed. Default: 1.
    pub tie_seed: Option<u64>,
    /// A page of more entries makes 1C run out of memory. Default: no limit.
    pub max_page_entries: Option<usize>,
    /// A page of more bytes makes 1C run out of memory. Default: no limit.
    pub max_page_bytes: Option<usize>,
    /// A query whose matching record sets hold more rows makes 1C run out of memory, however small its `$top`.
    /// Default: no limit.
    pub max_loaded_rows: Option<usize>,
    /// The text of the 500 when 1C runs out of memory, such as [`CALL_MEMORY_LIMIT`].
    /// Default: «Недостаточно памяти».
    pub memory_message: &'static str,
    /// A request with a `RecordSet/any` filter takes a time in this range, however narrow its period.
    /// A live base took 11 to 14 seconds. Default: no time.
    pub any_filter_cost: Range<Duration>,
    /// No feed has more entries, whatever `$top` says. Default: no limit.
    pub page_cap: Option<usize>,
    /// One in this many feeds of several entries is incomplete: one entry is missing, or all from it on.
    /// Default: none.
    pub short_page_every: Option<u64>,
    /// The base is on SQL Server with no date offset: a filter with a year before 1753 gives 500.
    /// Default: off.
    pub sql_server_dates: bool,
    /// What `$skip` does in a virtual table. Default: it is refused.
    pub virtual_paging: VirtualPaging,
    /// What a filter by recorder does in a virtual table. Default: it works.
    pub recorder_filter: RecorderFilter,
    /// A virtual table of more rows makes 1C run out of memory. Default: no limit.
    pub max_virtual_rows: Option<usize>,
}

/// Reports differ on this. In both cases `$top` and `Top` take arbitrary rows, and no order is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VirtualPaging {
    /// `$skip` gives 400.
    Refused,
    /// `$skip` is accepted, and pages repeat some rows and lose others.
    LosesRows,
}

/// Reports differ on this too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecorderFilter {
    /// With `cast`, it gives exactly that recorder's rows.
    Works,
    /// It gives 500.
    Fails,
    /// It gives 200 with no rows.
    FindsNothing,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            credentials: None,
            deletions_arrive: true,
            independent_registers_arrive: true,
            resend_unacknowledged: true,
            recorder_type_last: true,
            this_node: false,
            json_bom: false,
            iis: false,
            html_404: false,
            latency: Duration::ZERO,
            count: true,
            inline_count_ignores_paging: true,
            tie_seed: Some(1),
            max_page_entries: None,
            max_page_bytes: None,
            max_loaded_rows: None,
            memory_message: "Недостаточно памяти",
            any_filter_cost: Duration::ZERO..Duration::ZERO,
            page_cap: None,
            short_page_every: None,
            sql_server_dates: false,
            virtual_paging: VirtualPaging::Refused,
            recorder_filter: RecorderFilter::Works,
            max_virtual_rows: None,
        }
    }
}
