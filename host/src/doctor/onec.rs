//! A 1C base: address, login, plan, node, and the objects of schedules. Only `$metadata` and the
//! list of nodes are asked for; `SelectChanges` would change 1C's queue.

use std::collections::HashMap;
use std::time::Duration;

use chrono::Local;

use super::{Findings, Report};
use crate::config::{ExchangeSettings, Settings};
use crate::error::{ErrorKind, Result};
use crate::model::names::NameScope;
use crate::model::suggest::nearest;
use crate::onec::exchange::position::{Position, locate};
use crate::onec::nodes::{self, Node};
use crate::onec::{Base, subject};
use crate::retry;
use crate::warehouse::state::nodes::{NodeRecord, Progress};
use crate::warehouse::state::{migrations, names};

/// Someone is waiting at a terminal.
const LONGEST_CONNECT: Duration = Duration::from_secs(10);

/// Gives the tables that the base can fill, each with the command that does so.
pub async fn check(
    report: &mut Report,
    settings: &Settings,
    exchange: &ExchangeSettings,
    findings: &Findings,
) -> Option<HashMap<String, String>> {
    let base = reach(report, exchange).await?;
    // A fault of the database has been reported already.
    let (mut names, progress) = recorded(exchange, findings).await.unwrap_or_default();
    let is_here = |schema: &Option<String>| *schema == exchange.database.schema;
    let is_first =
        settings.exchange_into(&exchange.database.schema).is_ok_and(|first| std::ptr::eq(first, exchange));
    let schedules: Vec<_> = settings.schedules.iter().filter(|one| is_here(&one.schema)).collect();

    if (exchange.plan.is_some() || exchange.node.is_some() || schedules.is_empty())
        && let Err(error) = check_exchange(report, &base, exchange, progress).await
    {
        report.fail_with(&error, "Give the OData user the rights to read and update the plan.");
    }
    for schedule in schedules.iter().filter(|_| is_first) {
        let period = schedule.bounds.at(Local::now().naive_local()).unwrap_or_default();
        match subject::check(&base, &mut names, &schedule.object, &period).await {
            Ok(object) => report.pass(format!("the schedule {} loads {object}", schedule.name)),
            Err(error) => report.fail_with(
                &error.during(format!("the schedule {}", schedule.name)),
                "Correct it in pritok.toml, or publish the object to OData.",
            ),
        }
    }
    let tables = subject::tables(&base, &mut names).await.ok()?;
    Some(tables.into_iter().map(|(table, object)| (table, format!("pritok full-load {object}"))).collect())
}

async fn reach(report: &mut Report, exchange: &ExchangeSettings) -> Option<Base> {
    let mut hasty = exchange.clone();
    hasty.base.connect_timeout = hasty.base.connect_timeout.min(LONGEST_CONNECT);
    let (root, login) = (&exchange.base.root, &exchange.base.login);
    let reaching = async {
        let base = Base::new(&hasty)?;
        subject::tables(&base, &mut NameScope::default()).await.map(|tables| (base, tables.len()))
    };
    let error = match reaching.await {
        Ok((base, tables)) => {
            let user = login.as_ref().map_or("with no login".to_owned(), |(user, _)| format!("as {user}"));
            report.pass(format!("{root} answers {user}, and publishes {tables} tables"));
            if login.is_some() && root.scheme() == "http" {
                report.warn(
                    "the password travels unencrypted",
                    "Publish the base over https, unless the network is trusted.",
                );
            }
            return Some(base);
        }
        Err(error) => error,
    };
    let is_odd = |password: &str| password.trim().trim_matches(['"', '\'']) != password;
    let remedy = match (error.kind(), login) {
        (ErrorKind::OnecLogin, None) => "Set CDC1C_ODATA_USER and CDC1C_ODATA_PASSWORD.",
        (ErrorKind::OnecLogin, Some((_, password))) if is_odd(password) => {
            "The password begins or ends with a quote or a space. It is sent as it is: remove them unless they belong to it."
        }
        (ErrorKind::OnecNotFound, _) => {
            "Check the base's name in CDC1C_ODATA_URL, and that it is published with «Публиковать стандартный интерфейс OData»."
        }
        (ErrorKind::Settings, _) => "Correct that setting.",
        (kind, _) => retry::verdict(kind).advice,
    };
    report.fail(error.to_string(), remedy);
    None
}

async fn recorded(exchange: &ExchangeSettings, findings: &Findings) -> Result<(NameScope, Option<Progress>)> {
    let Some(db) = findings.databases.get(&exchange.database.schema) else { return Ok(Default::default()) };
    let mut conn = db.connect("doctor").await?;
    if !migrations::is_current(db, &mut conn).await? {
        return Ok(Default::default());
    }
    let progress = match NodeRecord::of(exchange) {
        Some(record) => record.progress(&mut conn).await?,
        None => None,
    };
    Ok((names::of_tables(&mut conn).await?, progress))
}

async fn check_exchange(
    report: &mut Report,
    base: &Base,
    exchange: &ExchangeSettings,
    before: Option<Progress>,
) -> Result<()> {
    let Some(plan) = check_plan(report, &nodes::plans(base).await?, exchange.plan.as_deref()) else {
        return Ok(());
    };
    let nodes = nodes::of_plan(base, plan).await?;
    match nodes::choose(&nodes, plan, exchange.node.as_deref()) {
        Ok(node) => check_node(report, plan, node, before),
        Err(error) => {
            report.fail(error.to_string(), "`pritok nodes create` makes a node, and prints its GUID.")
        }
    }
    Ok(())
}

fn check_plan<'a>(report: &mut Report, plans: &[String], typed: Option<&'a str>) -> Option<&'a str> {
    const PUBLISH: &str = "add it to the list of УстановитьСоставСтандартногоИнтерфейсаOData";
    let near = typed.and_then(|typed| nearest(typed, plans.iter().map(String::as_str)));
    let (text, remedy) = match typed {
        Some(typed) if plans.iter().any(|plan| plan.to_lowercase() == typed.to_lowercase()) => {
            return Some(typed);
        }
        _ if plans.is_empty() => (
            "the base publishes no exchange plan".to_owned(),
            format!("Create one in the Designer, and {PUBLISH}."),
        ),
        None => {
            ("CDC1C_EXCHANGE_NAME is not set".to_owned(), format!("Set it to one of: {}.", plans.join(", ")))
        }
        Some(typed) => (
            format!("the base publishes no exchange plan {typed}"),
            match near {
                Some(near) => format!("Did you mean {near}? Otherwise {PUBLISH}."),
                None => format!("Choose one of {}, or {PUBLISH}.", plans.join(", ")),
            },
        ),
    };
    report.fail(text, remedy);
    None
}

fn check_node(report: &mut Report, plan: &str, node: &Node, before: Option<Progress>) {
    let Node { received_no, sent_no, .. } = *node;
    report.pass(format!(
        "the plan {plan} has the node {} ({}), at package {received_no}",
        node.guid,
        node.code()
    ));
    if node.this_node.is_none() && node.code().is_empty() {
        report.warn(
            "the node has no code, like the base's own («ЭтотУзел»)",
            "If it is that one, use `pritok nodes create`.",
        );
    }
    // A daemon may have moved on since the record was read, so only counters that went back prove anything.
    match locate(before, received_no, sent_no) {
        Position::WentBack => report.warn(
            "the node's counters went back, as when 1C is restored from a backup",
            "The next run queues full loads. Rows that 1C no longer has need `pritok full-load OBJECT --mark-missing`.",
        ),
        Position::Unrecorded if before.is_none() && sent_no > 0 => report.warn(
            "something else has read this node before",
            "Make sure that it has stopped: a node with two readers loses changes.",
        ),
        _ => {}
    }
}
