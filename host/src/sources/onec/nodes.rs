//! The nodes of an exchange plan.

use std::fmt::Write;

use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use uuid::Uuid;

use super::base::Base;
use super::request::Request;
use super::xml::XmlError;
use crate::error::{Error, Result};
use crate::model::excerpt;

const MAX_LIST_BYTES: u64 = 16 << 20;

pub const OWN_NODE_UNKNOWN: &str = "One node of each plan is the base's own («ЭтотУзел») and gets no changes. \
    1C's OData does not show which node that is";
pub const OWN_NODE_CHECK: &str = "It often has no code, and 1C marks it with a dot in the plan's list. \
    A node made by `pritok nodes create` is never the base's own.";

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "Ref_Key")]
    pub guid: Uuid,
    #[serde(default)]
    code: Value,
    #[serde(default)]
    description: Value,
    #[serde(deserialize_with = "counter")]
    pub received_no: i64,
    #[serde(deserialize_with = "counter")]
    pub sent_no: i64,
    /// Not every platform sends it.
    #[serde(default)]
    pub this_node: Option<bool>,
}

impl Node {
    pub fn code(&self) -> String {
        text(&self.code)
    }

    pub fn name(&self) -> String {
        text(&self.description)
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => excerpt(text, 100),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// 1C sends a 64-bit number as a string, and a shorter one as a number.
fn counter<'de, D: Deserializer<'de>>(input: D) -> Result<i64, D::Error> {
    let value = Value::deserialize(input)?;
    let number = value.as_i64().or_else(|| value.as_str()?.parse().ok());
    number
        .filter(|number| (0..i64::MAX - 2).contains(number))
        .ok_or_else(|| serde::de::Error::custom("not a message number"))
}

pub async fn of_plan(base: &Base, plan: &str) -> Result<Vec<Node>> {
    #[derive(Deserialize)]
    struct NodeList {
        value: Vec<Node>,
    }
    let listing = async {
        let request = Request::get(&format!("ExchangePlan_{plan}")).with("$format", "json");
        let reply = base.client.fetch(&request).await?;
        let body = reply.head(MAX_LIST_BYTES)?;
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        serde_json::from_slice(json).map(|list: NodeList| list.value).map_err(|error| {
            let reason = XmlError::Document(format!("is not a list of nodes: {error}"));
            base.client.redact(reply.explain(reason)).caused_by(error)
        })
    };
    listing.await.map_err(|error| error.during(format!("listing the nodes of plan {plan}")))
}

pub async fn plans(base: &Base) -> Result<Vec<String>> {
    let metadata = base.metadata().await?;
    let plans = metadata.objects().filter_map(|object| object.strip_prefix("ExchangePlan_"));
    Ok(plans.map(str::to_owned).collect())
}

/// Refuses a code that is taken, so that repeating the command cannot leave a node that nobody reads.
pub async fn create(base: &Base, plan: &str, code: &str, name: &str) -> Result<Node> {
    if code.is_empty() {
        return Err(Error::settings("a node needs a code: give --code"));
    }
    let before = of_plan(base, plan).await?;
    if let Some(same) = before.iter().find(|node| node.code().to_lowercase() == code.to_lowercase()) {
        return Err(Error::refused(format!(
            "plan {plan} already has the node {} with the code {code}. Use it if nothing else reads it, or give another --code",
            same.guid
        )));
    }
    let node = json!({ "Code": code, "Description": name });
    let created = base.client.fetch(&Request::post(&format!("ExchangePlan_{plan}")).with_json(&node)).await;
    // Only the list shows whether it worked: the reply can be lost, and 1C can shorten the code.
    let is_new =
        |node: &Node| before.iter().all(|old| old.guid != node.guid) && code.starts_with(&node.code());
    of_plan(base, plan).await?.into_iter().find(is_new).ok_or_else(|| {
        let cause = created.err().map_or_else(|| Error::refused("1C does not list it"), Error::from);
        let advice = "Give the OData user the right «Добавление» on the plan, or create the node in 1C";
        Error::refused(format!("cannot create a node of plan {plan}: {cause}. {advice}")).caused_by(cause)
    })
}

/// Finds the configured node. Otherwise the error lists the nodes to choose from.
pub fn choose<'a>(nodes: &'a [Node], plan: &str, guid: Option<&str>) -> Result<&'a Node> {
    let found = nodes.iter().find(|node| guid == Some(&node.guid.to_string()));
    let problem = match (guid, found) {
        (_, Some(node)) if node.this_node != Some(true) => return Ok(node),
        (Some(guid), Some(_)) => format!("{guid} is the base's own node, which gets no changes"),
        (Some(guid), None) => format!("{guid:?} is not a node of this plan"),
        (None, _) => "is not set".to_owned(),
    };
    let mut message =
        format!("CDC1C_QUEUE_GUID {problem}. Set it to one of the nodes of exchange plan {plan}:");
    for node in nodes.iter().filter(|node| node.this_node != Some(true)) {
        let _ = write!(message, "\n    {}  {}  {}", node.guid, node.code(), node.name());
    }
    if nodes.iter().any(|node| node.this_node.is_none()) {
        message.push_str("\nOne of these is the base's own node (ЭтотУзел), often the one with no code: do not use that one.");
    }
    if nodes.len() < 2 {
        message.push_str(
            "\nThe plan has no node for the warehouse yet: create one in 1C, or with `pritok nodes create`.",
        );
    }
    Err(Error::settings(message))
}
