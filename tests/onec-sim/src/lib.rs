//! A stateful simulator of 1C:Enterprise's OData interface and exchange plans, served over real HTTP.
//!
//! Describe a base with a [`Config`] (or take one from [`presets`]), start a [`Simulator`], write
//! [`Record`]s to it and point the client under test at [`Simulator::url`]. [`Behaviour`] picks among
//! the ways real servers differ, and a [`Fault`] breaks chosen requests.
//!
//! Names of objects are the full OData ones (`Catalog_Номенклатура`) everywhere but in the constructors
//! of [`Object`]. Naming an object, plan or field that does not exist is a bug in the test, and panics.

mod atom;
mod base;
mod behaviour;
mod config;
mod exchange;
mod fault;
mod field;
mod generate;
mod import;
mod layout;
mod metadata;
mod node;
mod object;
pub mod presets;
mod reading;
mod record;
mod replay;
mod reply;
mod request;
mod router;
mod server;
mod simulator;
mod snapshot;
mod state;
mod table;
mod tls;
mod transfer;

pub use behaviour::{Behaviour, CALL_MEMORY_LIMIT, DEFAULT_NODE, Options, RecorderFilter, VirtualPaging};
pub use config::{Config, Plan};
pub use exchange::Counters;
pub use fault::{Fault, Gate};
pub use field::Kind;
pub use node::Node;
pub use object::Object;
pub use reading::{Restriction, VirtualRow};
pub use record::{EMPTY_DATE, EMPTY_GUID, Record, guid};
pub use reply::ErrorBody;
pub use request::{LoggedRequest, RequestKind};
pub use simulator::Simulator;
pub use snapshot::{Row, Snapshot, TableSnapshot};
