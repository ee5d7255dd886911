//! Incoming requests, and the log of them.

use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Method;
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use crate::reading::virtual_tables::FUNCTIONS;

pub(crate) const ROOT_PATH: &str = "/base/odata/standard.odata";

/// What a request asks for. A test chooses by it which requests get a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RequestKind {
    /// `$metadata`.
    Metadata,
    /// A read of an exchange plan.
    Nodes,
    /// A `POST` of a new node to an exchange plan.
    NewNode,
    /// `SelectChanges`.
    Select,
    /// `NotifyChangesReceived`.
    Acknowledge,
    /// A read of an entity set.
    Page,
    /// A read by key, or of a set filtered by `Ref_Key eq`, `Recorder eq` or `Recorder_Key eq`.
    KeyLookup,
    /// `$count`.
    Count,
    /// A register's balances, turnovers, slice or entries with sub-conto.
    VirtualTable,
    /// The service document, or a path outside the OData root.
    Other,
}

/// A request as it arrived, whether or not it was answered.
#[derive(Clone, Debug)]
pub struct LoggedRequest {
    /// What it asked for.
    pub kind: RequestKind,
    /// Its `MessageNo`, if it had one.
    pub message_no: Option<u64>,
    /// Its decoded path below the OData root, and its query.
    pub target: String,
    /// When it arrived.
    pub at: Instant,
}

pub(crate) struct Request {
    pub head: Parts,
    pub body: Bytes,
    pub inside_root: bool,
    /// The decoded path below the root.
    pub resource: String,
    pub options: Vec<(String, String)>,
}

pub(crate) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Request {
    pub fn new(head: Parts, body: Bytes) -> Self {
        let below =
            head.uri.path().strip_prefix(ROOT_PATH).filter(|rest| rest.is_empty() || rest.starts_with('/'));
        let resource = decode(below.unwrap_or_default().trim_matches('/'));
        let pairs = head.uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
        let options = pairs.map(|(name, value)| (decode(name), decode(value))).collect();
        Self { inside_root: below.is_some(), resource, options, head, body }
    }

    pub fn query(&self) -> &str {
        self.head.uri.query().unwrap_or_default()
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn message_no(&self) -> Option<u64> {
        self.option("MessageNo")?.parse().ok()
    }

    pub fn wants_json(&self) -> bool {
        self.option("$format").is_some_and(|format| format.contains("json"))
    }

    pub fn is_post_without_length(&self) -> bool {
        self.head.method == Method::POST && !self.head.headers.contains_key(CONTENT_LENGTH)
    }

    pub fn is_from(&self, user: &str, password: &str) -> bool {
        let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
        self.head.headers.get(AUTHORIZATION).is_some_and(|header| header == &expected)
    }

    pub fn kind(&self) -> RequestKind {
        let filter = self.option("$filter").unwrap_or_default();
        let names_keys =
            ["Ref_Key eq ", "Recorder eq ", "Recorder_Key eq "].iter().any(|key| filter.contains(key));
        match self.resource.as_str() {
            "" => RequestKind::Other,
            "$metadata" => RequestKind::Metadata,
            "SelectChanges" => RequestKind::Select,
            "NotifyChangesReceived" => RequestKind::Acknowledge,
            plan if plan.starts_with("ExchangePlan_") && self.head.method == Method::POST => {
                RequestKind::NewNode
            }
            plan if plan.starts_with("ExchangePlan_") => RequestKind::Nodes,
            set if set.ends_with("/$count") => RequestKind::Count,
            set if set.split(['/', '(']).nth(1).is_some_and(|name| FUNCTIONS.contains(&name)) => {
                RequestKind::VirtualTable
            }
            set if set.contains('(') || names_keys => RequestKind::KeyLookup,
            _ => RequestKind::Page,
        }
    }

    pub fn logged(&self) -> LoggedRequest {
        let separator = if self.query().is_empty() { "" } else { "?" };
        let target = format!("{}{separator}{}", self.resource, decode(self.query()));
        LoggedRequest { kind: self.kind(), message_no: self.message_no(), target, at: Instant::now() }
    }
}
