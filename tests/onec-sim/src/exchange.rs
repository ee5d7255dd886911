//! Exchange plans: the node list, `SelectChanges` and `NotifyChangesReceived`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::atom::Atom;
use crate::base::Base;
use crate::behaviour::Behaviour;
use crate::field::{Field, Form, Kind, Property};
use crate::layout::{Layout, RECORD_SET};
use crate::object::Class;
use crate::record::{Line, Record};
use crate::reply::{Outcome, Refusal, Reply};
use crate::request::Request;
use crate::table::Key;

/// A node's message numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// `SentNo`: the number of the last `SelectChanges`.
    pub sent: u64,
    /// `ReceivedNo`: the number of the last acknowledgement.
    pub received: u64,
}

pub(crate) struct Registration {
    pub message_no: Option<u64>,
    /// Holds the key, which is all that is left of a deleted entry.
    pub identity: Arc<Record>,
}

#[derive(Default)]
pub(crate) struct NodeState {
    pub plan: String,
    pub guid: String,
    pub code: String,
    pub name: Option<String>,
    pub own: bool,
    pub counters: Counters,
    pub registrations: BTreeMap<(String, Key), Registration>,
}

impl NodeState {
    pub fn acknowledge(&mut self, number: u64) {
        self.registrations.retain(|_, registration| registration.message_no.is_none_or(|n| n > number));
        self.counters.received = number;
    }

    fn record(&self) -> Record {
        Record::object(&self.guid)
            .set("Code", &self.code)
            .set(
                "Description",
                self.name.as_deref().unwrap_or(if self.own {
                    "Эта база"
                } else {
                    "Хранилище данных"
                }),
            )
            .set("SentNo", self.counters.sent)
            .set("ReceivedNo", self.counters.received)
            .set("ThisNode", self.own)
    }
}

pub(crate) fn plan_layout(plan: &str, behaviour: &Behaviour) -> Layout {
    let fields = [
        ("Ref_Key", Kind::Uuid),
        ("Code", Kind::String),
        ("Description", Kind::String),
        ("DataVersion", Kind::String),
        ("DeletionMark", Kind::Boolean),
        ("SentNo", Kind::Int64),
        ("ReceivedNo", Kind::Int64),
        ("ExchangeDate", Kind::Date),
    ];
    let properties = fields
        .into_iter()
        .chain(behaviour.this_node.then_some(("ThisNode", Kind::Boolean)))
        .flat_map(|(name, kind)| Field::attribute(name, kind).properties())
        .map(|property| Property { key: property.name == "Ref_Key", ..property });
    Layout::flat(format!("ExchangePlan_{plan}"), properties.collect())
}

impl Base {
    /// Finds the node that `ExchangePlan_P(guid'…')` names.
    fn find_node(&self, segment: &str) -> Result<usize, Refusal> {
        let (plan, guid) = segment
            .strip_prefix("ExchangePlan_")
            .and_then(|rest| rest.strip_suffix("')")?.split_once("(guid'"))
            .ok_or_else(|| Refusal::new(400, 6, format!("Неверная ссылка на узел: {segment}")))?;
        self.check_plan(plan)?;
        let is_named = |node: &NodeState| node.plan == plan && node.guid.eq_ignore_ascii_case(guid);
        self.nodes.iter().position(is_named).ok_or_else(Refusal::no_instance)
    }

    fn check_plan(&self, plan: &str) -> Result<(), Refusal> {
        let known = self.nodes.iter().any(|node| node.plan == plan);
        known.then_some(()).ok_or_else(|| Refusal::no_type(&format!("ExchangePlan_{plan}")))
    }

    /// The node and the message number that an exchange function was called with.
    pub fn exchange_point(&self, request: &Request) -> Result<(usize, u64), Refusal> {
        let missing = |name| Refusal::bad_option(format!("Не задан параметр {name}"));
        let segment = request
            .option("DataExchangePoint")
            .and_then(|point| point.strip_prefix('\'')?.strip_suffix('\'')?.rsplit('/').next())
            .ok_or_else(|| missing("DataExchangePoint"))?;
        let node = self.find_node(segment)?;
        if self.nodes[node].own {
            return Err(Refusal::new(500, -1, "Обмен с собственным узлом невозможен"));
        }
        Ok((node, request.message_no().ok_or_else(|| missing("MessageNo"))?))
    }

    pub fn select_changes(&mut self, node: usize, number: u64, root: &str, behaviour: &Behaviour) -> Outcome {
        let mut atom = Atom::feed(root, &self.config, behaviour).with_recorder_in_rows();
        let mut sent = Vec::new();
        for ((object, key), registration) in &mut self.nodes[node].registrations {
            let table = &self.tables[object];
            let withheld = !table.object.published
                || (table.object.class == Class::Independent && !behaviour.independent_registers_arrive)
                || (!behaviour.resend_unacknowledged && registration.message_no.is_some_and(|n| n != number));
            if withheld {
                continue;
            }
            let identity = &*registration.identity;
            match table.entries.get(key) {
                Some(record) => atom.entry(&table.layout, Line::entry(record)),
                None if table.object.has_recorder() => {
                    atom.entry(&table.layout, Line::entry(&identity.clone().part(RECORD_SET, [])));
                }
                None if behaviour.deletions_arrive => atom.deleted_entry(&table.layout, identity),
                None => {}
            }
            sent.push(&mut registration.message_no);
        }
        let reply = atom.finish()?;
        for message_no in sent {
            message_no.get_or_insert(number);
        }
        self.nodes[node].counters.sent = number;
        Ok(reply)
    }

    /// Answers a `POST` to `ExchangePlan_P`. A code has the Designer's default length, and is unique.
    pub fn create_node(&mut self, request: &Request, behaviour: &Behaviour) -> Outcome {
        let plan = request.resource.trim_start_matches("ExchangePlan_");
        self.check_plan(plan)?;
        let sent: Option<Value> = serde_json::from_slice(&request.body).ok().filter(|_| request.wants_json());
        let sent = sent.ok_or_else(|| Refusal::new(400, 1, "Не удалось разобрать тело запроса"))?;
        let code: String = sent["Code"].as_str().unwrap_or_default().chars().take(9).collect();
        if code.is_empty() || self.nodes.iter().any(|node| node.plan == plan && node.code == code) {
            return Err(Refusal::new(500, -1, "Значение поля \"Код\" не заполнено или не уникально"));
        }
        let node = self.add_node(plan, &code, false);
        self.nodes[node].name = sent["Description"].as_str().map(str::to_owned);
        let created = to_json(&plan_layout(plan, behaviour), &self.nodes[node].record());
        Ok(Reply::json(201, &created, behaviour.json_bom))
    }

    /// Answers a read of `ExchangePlan_P`, whole or by key.
    pub fn list_nodes(&self, request: &Request, root: &str, behaviour: &Behaviour) -> Outcome {
        let segment = request.resource.as_str();
        let by_key = segment.contains('(');
        let nodes: Vec<&NodeState> = if by_key {
            vec![&self.nodes[self.find_node(segment)?]]
        } else {
            let plan = segment.trim_start_matches("ExchangePlan_");
            self.check_plan(plan)?;
            self.nodes.iter().filter(|node| node.plan == plan).collect()
        };
        let layout = plan_layout(&nodes[0].plan, behaviour);
        if !request.wants_json() {
            let start = if by_key { Atom::single } else { Atom::feed };
            let mut atom = start(root, &self.config, behaviour);
            nodes.iter().for_each(|node| atom.entry(&layout, Line::entry(&node.record())));
            return atom.finish();
        }
        let mut values: Vec<Value> = nodes.iter().map(|node| to_json(&layout, &node.record())).collect();
        let mut document = if by_key { values.remove(0) } else { json!({ "value": values }) };
        document["odata.metadata"] = format!("{root}/$metadata#{}", layout.name).into();
        Ok(Reply::json(200, &document, behaviour.json_bom))
    }
}

/// A node's only numbers are Int64, which JSON carries as strings.
fn to_json(layout: &Layout, node: &Record) -> Value {
    let member = |property: &Property| {
        let text = node.value(property).unwrap_or_default();
        let value = if property.form == Form::Boolean { json!(text == "true") } else { json!(text) };
        (property.name.clone(), value)
    };
    layout.properties.iter().map(member).collect::<Map<_, _>>().into()
}
