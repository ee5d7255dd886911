//! What in a status needs a person, and what that person should do. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::backlog::Backlog;
use super::gaps;
use super::report::{
    ExchangeStatus, Finding, Level, NAMES_SHOWN, Problem, SqlServerTable, Status, listed, short_duration,
};
use crate::handlers::control::HandlerStatus;
use crate::jobs::JobKind;
use crate::jobs::health::JobHealth;

const LONG_LAG_SECONDS: f64 = 900.0;

/// The worst first. `expects_daemon` is false where Pritok is run one cycle at a time.
pub fn find(status: &Status, expects_daemon: bool) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut add = |schema: &str, subject: &str, detail: Option<&String>, finding: Option<Finding>| {
        problems.extend(finding.map(|(level, code, summary, remedy)| {
            let (schema, subject) = (schema.to_owned(), subject.to_owned());
            Problem { level, code, schema, subject, summary, detail: detail.cloned(), remedy }
        }));
    };
    let not_set_up = |place: &str| {
        let remedy = "Start `pritok`. If it is running, see its log, or run `pritok doctor`.";
        Some((Level::Failing, "not_set_up", format!("Pritok has not run on {place} yet"), remedy))
    };
    for schema in &status.old_format {
        let summary = format!("The schema {schema} has an older format");
        let remedy = "Stop the older Pritok, back up the schema, and run `pritok migrate`.";
        add(schema, schema, None, Some((Level::Failing, "old_format", summary, remedy)));
    }
    if status.schemas.is_empty() {
        add("", "", None, not_set_up("this warehouse").filter(|_| status.old_format.is_empty()));
        return problems;
    }
    for schema in &status.not_set_up {
        add(schema, schema, None, not_set_up(&format!("the schema {schema}")));
    }
    for wait in status.lock_waits.iter().take(NAMES_SHOWN) {
        let (pid, remedy) = (
            wait.blocker.pid.to_string(),
            "Commit or roll back that transaction, or end it with pg_terminate_backend.",
        );
        let finding =
            (Level::Warning, "blocked", format!("Pritok is waiting for the session with pid {pid}"), remedy);
        add(&status.schemas[0], &pid, Some(&wait.to_string()), Some(finding));
    }
    for gap in gaps::find(status) {
        add(gap.schema, &listed(&gap.names), gap.reason, Some(gap.finding()));
    }
    for source in &status.sources {
        add(&source.schema, &source.plan, None, of_taken_node(source));
        add(&source.schema, &source.plan, source.error.as_ref(), of_source(source, expects_daemon));
    }
    // A server that is down fails all its tables with the same error, which is one problem.
    let mut groups: BTreeMap<_, Vec<&SqlServerTable>> = BTreeMap::new();
    for table in status.tables.iter().filter(|table| table.state.enabled) {
        let is_unread = !table.has_reader && (expects_daemon || table.is_stale);
        if table.state.error.is_some() || table.is_stale || is_unread {
            groups.entry((&table.schema, table.state.error.as_ref(), is_unread)).or_default().push(table);
        }
    }
    for ((schema, error, is_unread), tables) in groups {
        let names = listed(&Vec::from_iter(tables.iter().map(|table| table.state.source_table.as_str())));
        add(schema, &names, error, Some(of_tables(&tables, &names, error.is_some(), is_unread)));
    }
    for backlog in &status.backlogs {
        add(&backlog.schema, backlog.register.as_deref().unwrap_or("views"), None, of_backlog(backlog));
    }
    for handler in &status.handlers {
        let detail = handler.last_error.as_ref().or(handler.doubt.as_ref());
        add(&handler.schema, &handler.name, detail, of_handler(handler, expects_daemon));
    }
    for object in status.objects.iter().filter(|object| object.error.is_some()) {
        let summary = format!("The full load of {} has failed", object.object);
        let remedy = "Fix the cause. Pritok retries a queued load by itself; start any other load again. To give it up, run `pritok full-load OBJECT --cancel`.";
        let finding = (Level::Warning, "load_failed", summary, remedy);
        add(&object.schema, &object.object, object.error.as_ref(), Some(finding));
    }
    for object in status.objects.iter().filter(|object| object.needs_repair) {
        let summary = format!("{} may hold rows that 1C has deleted", object.object);
        let remedy = "Run `pritok full-load OBJECT --mark-missing`, and fix what it reports.";
        add(&object.schema, &object.object, None, Some((Level::Warning, "repair_needed", summary, remedy)));
    }
    for waiting in &status.quarantine {
        let summary = format!("{} has entries in quarantine: {}", waiting.object, waiting.entries);
        let remedy =
            "Correct the objects in 1C and save them, or fix the cause and run `pritok quarantine retry`.";
        let finding = (Level::Warning, "quarantine", summary, remedy);
        add(&waiting.schema, &waiting.object, Some(&waiting.last_reason), Some(finding));
    }
    for job in status.jobs.iter().filter(|job| job.error.is_some()) {
        add(&job.schema, &job.name, job.error.as_ref(), of_other_job(job));
    }
    problems.sort_by_key(|problem| Reverse(problem.level));
    problems
}

fn of_source(source: &ExchangeStatus, expects_daemon: bool) -> Option<Finding> {
    let ExchangeStatus { plan, is_stale, age_seconds, .. } = source;
    let age = short_duration(age_seconds.unwrap_or_default());
    let level = if *is_stale || age_seconds.is_none() { Level::Failing } else { Level::Warning };
    Some(if source.error.is_some() {
        let remedy = "The changes wait in 1C, and nothing is lost. Fix the cause; Pritok retries by itself.";
        (level, "source_failing", format!("The exchange {plan} is failing"), remedy)
    } else if !source.has_reader && (expects_daemon || level == Level::Failing) {
        let remedy = "Start `pritok`. If you no longer use this node, run `pritok nodes retire`.";
        (level, "source_unread", format!("No process is reading the exchange {plan}"), remedy)
    } else if *is_stale {
        let remedy =
            "1C is building a large package, or Pritok is storing one. If it repeats, keep packages smaller.";
        (level, "source_stale", format!("The exchange {plan} is {age} behind"), remedy)
    } else {
        return None;
    })
}

fn of_taken_node(source: &ExchangeStatus) -> Option<Finding> {
    let summary =
        format!("Something else had read the node of {} up to package {}", source.plan, source.taken_at_no?);
    let remedy = "If another warehouse still reads it, stop one of the two, and load the other again. Then run `pritok accept`.";
    Some((Level::Warning, "node_was_read", summary, remedy))
}

fn of_backlog(backlog: &Backlog) -> Option<Finding> {
    let (code, remedy) = match (&backlog.register, backlog.has_runner) {
        (None, false) => (
            "views_unrun",
            "Start `pritok` with views = true, or run `pritok views update`. If you no longer use them, run `pritok views drop`.",
        ),
        (Some(_), false) => (
            "views_unrun",
            "Start `pritok` with the register in ext_dimensions, or run `pritok views update`.",
        ),
        (Some(_), true) if backlog.is_long => (
            "ext_dimensions_behind",
            "Until then, the views show NULL for them. If this lasts, the stored entries differ from 1C: run `pritok verify`.",
        ),
        _ => return None,
    };
    Some((Level::Warning, code, backlog.summary(), remedy))
}

/// The sources and handlers whose data is older than `limit` seconds.
pub fn older_than(status: &Status, limit: f64) -> Vec<Problem> {
    let sources = status.sources.iter().map(|one| (&one.schema, &one.plan, one.age_seconds));
    let tables = status.tables.iter().filter(|one| one.state.enabled);
    let tables = tables.map(|one| (&one.schema, &one.state.source_table, one.age_seconds));
    let handlers = status.handlers.iter().map(|one| (&one.schema, &one.name, Some(one.lag_seconds)));
    let old = sources.chain(tables).chain(handlers).filter(|(.., age)| age.is_none_or(|age| age > limit));
    let problem = |(schema, name, age): (&String, &String, Option<f64>)| Problem {
        level: Level::Failing,
        code: "too_old",
        schema: schema.clone(),
        subject: name.clone(),
        summary: age.map_or(format!("{name} has not been read yet"), |age| {
            format!("{name} is {} behind", short_duration(age))
        }),
        detail: None,
        remedy: "That is more than --max-age allows. `pritok wait` returns when it has caught up.",
    };
    old.map(problem).collect()
}

fn of_tables(tables: &[&SqlServerTable], names: &str, has_error: bool, is_unread: bool) -> Finding {
    let is_behind = tables.iter().any(|table| table.is_stale || table.age_seconds.is_none());
    let level = if is_behind { Level::Failing } else { Level::Warning };
    if has_error {
        let remedy = "Fix the cause; Pritok retries by itself.";
        (level, "table_failing", format!("Copying {names} from SQL Server is failing"), remedy)
    } else if is_unread {
        (level, "table_unread", format!("No process is copying {names} from SQL Server"), "Start `pritok`.")
    } else {
        let remedy = "A run is long, or waits for a free worker. See the log, or raise sqlserver_workers.";
        (level, "table_stale", format!("Copying {names} from SQL Server is behind"), remedy)
    }
}

fn of_handler(handler: &HandlerStatus, expects_daemon: bool) -> Option<Finding> {
    let name = &handler.name;
    let is_behind = handler.is_due || handler.is_rebuilding || handler.doubt.is_some();
    let is_output = handler.output_tables.is_some();
    Some(if !handler.enabled {
        let remedy = "Enable it. If you no longer use it, run `pritok handler remove`.";
        is_behind.then(|| {
            (
                Level::Warning,
                "handler_disabled",
                format!("The handler {name} is disabled, and is behind"),
                remedy,
            )
        })?
    } else if !handler.has_runner && expects_daemon {
        let remedy = match handler.is_mart {
            true => {
                "Start `pritok` with its file in the marts folder. If you no longer use the mart, run `pritok mart drop`."
            }
            false if is_output => {
                "Start `pritok` with its [[output]] in pritok.toml. If you no longer use it, run `pritok handler remove`."
            }
            false => {
                "Start `pritok` with its plugin in the folder. If you no longer use the handler, run `pritok handler remove`."
            }
        };
        (Level::Warning, "handler_unrun", format!("No process is running the handler {name}"), remedy)
    } else if !handler.waiting_for.is_empty() {
        let summary = format!("The handler {name} is waiting for {}", handler.waiting_for.join(", "));
        let remedy = "A table appears with its object's first change or full load, and its view also needs views = true. `pritok doctor` checks the names.";
        (Level::Warning, "handler_waiting", summary, remedy)
    } else if handler.last_error.is_some() {
        let remedy = match is_output {
            true => "Fix the cause. Pritok retries by itself, and skips no row.",
            false => {
                "Fix the cause, or correct the plugin or the query. Pritok retries by itself, and skips no row."
            }
        };
        (Level::Failing, "handler_failing", format!("The handler {name} is failing"), remedy)
    } else if handler.is_rebuilding || handler.doubt.is_some() {
        let remedy = "Its tables can be wrong until the rebuild ends. `pritok wait` returns then.";
        (
            Level::Warning,
            "handler_rebuilding",
            format!("The handler {name} has not finished its rebuild"),
            remedy,
        )
    } else if handler.is_behind_load {
        let summary = format!("The handler {name} has not processed the rows of a load yet");
        (Level::Warning, "handler_after_load", summary, "`pritok wait` returns when it has.")
    } else if handler.lag_seconds > LONG_LAG_SECONDS || handler.is_due && !handler.has_runner {
        let summary = format!("The handler {name} is {} behind", short_duration(handler.lag_seconds));
        let remedy = match is_output {
            true => "If Pritok is running, check the load of the receiver.",
            false => "If Pritok is running, look for its slow statement with `pritok plugin test`.",
        };
        (Level::Warning, "handler_behind", summary, remedy)
    } else {
        return None;
    })
}

/// A failing job of a kind that has no section of its own in the status.
fn of_other_job(job: &JobHealth) -> Option<Finding> {
    let JobHealth { kind, name, .. } = job;
    let with_section = [JobKind::Exchange, JobKind::Load, JobKind::Table, JobKind::Handler];
    if with_section.iter().any(|other| other.label() == kind) {
        None
    } else if kind == JobKind::Plugins.label() {
        let summary = format!("A plugin in {name} cannot be loaded");
        Some((Level::Warning, "plugin_broken", summary, "Replace the file, or remove it."))
    } else if kind == JobKind::Marts.label() {
        let summary = format!("A mart in {name} cannot be loaded");
        Some((Level::Warning, "mart_broken", summary, "Correct the file, or remove it."))
    } else if kind == JobKind::Settings.label() {
        let summary = format!("The changes in {name} were not applied");
        Some((
            Level::Warning,
            "settings_broken",
            summary,
            "Correct the file. Until then, the earlier settings stay in use.",
        ))
    } else if kind == JobKind::Restart.label() {
        let summary = format!("A change in {name} needs a restart");
        Some((Level::Warning, "restart_needed", summary, "Restart Pritok, or undo the change."))
    } else {
        let remedy = "Fix the cause; Pritok retries by itself. If you no longer run this job, delete its row in pritok_jobs.";
        Some((Level::Warning, "job_failing", format!("The {kind} job ({name}) is failing"), remedy))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::report::is_stale;

    #[test]
    fn a_sources_error_is_a_warning_while_its_data_is_fresh() {
        use Level::*;
        for (age, has_reader, has_error, expects_daemon, expected) in [
            (Some(419.0), true, false, true, None),
            (Some(421.0), true, false, true, Some((Failing, "source_stale"))),
            (Some(5.0), false, true, true, Some((Warning, "source_failing"))),
            (Some(421.0), false, true, true, Some((Failing, "source_failing"))),
            (None, false, true, true, Some((Failing, "source_failing"))),
            (None, true, false, true, None),
            (Some(5.0), false, false, true, Some((Warning, "source_unread"))),
            (Some(5.0), false, false, false, None),
            (Some(421.0), false, false, false, Some((Failing, "source_unread"))),
        ] {
            let source = ExchangeStatus {
                age_seconds: age,
                is_stale: is_stale(age, 60.0),
                has_reader,
                error: has_error.then(String::new),
                ..ExchangeStatus::default()
            };
            let found = of_source(&source, expects_daemon).map(|(level, code, ..)| (level, code));
            assert_eq!(found, expected, "{source:?}");
        }
    }
}
