//! Requests for a register's virtual tables, such as `X/Balance(Period=datetime'…')`.

use std::collections::HashMap;

use fastrand::Rng;

use super::condition::{ALWAYS, Condition, Scope};
use super::sums::{Register, SLOTS, VirtualRow};
use super::{exceeds, options, syntax};
use crate::atom::{DATA_SERVICES, escape};
use crate::base::Base;
use crate::behaviour::{Behaviour, RecorderFilter, VirtualPaging};
use crate::object::Class;
use crate::record::Line;
use crate::reply::{Outcome, Refusal, Reply, XML};
use crate::request::Request;
use crate::table::Table;

pub(crate) const FUNCTIONS: [&str; 5] =
    ["Balance", "Turnovers", "BalanceAndTurnovers", "SliceLast", "RecordsWithExtDimensions"];
const LAST_MOMENT: &str = "9999";

/// `moments` are `Period`, or `StartPeriod` and `EndPeriod`.
pub(crate) fn rows(
    base: &Base,
    table: &Table,
    function: &str,
    moments: &HashMap<&str, &str>,
    keeps: &dyn Fn(Line) -> bool,
) -> Result<Vec<VirtualRow>, Refusal> {
    let register = Register { base, table, keeps };
    let (known, classes): (&[_], &[_]) = match function {
        "Balance" => (&["Period"], &[Class::Balances, Class::Accounting]),
        "SliceLast" => (&["Period"], &[Class::Independent, Class::Subordinate]),
        "Turnovers" => {
            (&["StartPeriod", "EndPeriod"], &[Class::Balances, Class::Accounting, Class::Turnovers])
        }
        "BalanceAndTurnovers" => (&["StartPeriod", "EndPeriod"], &[Class::Balances, Class::Accounting]),
        _ => (&["StartPeriod", "EndPeriod"], &[Class::Accounting]),
    };
    if !classes.contains(&table.object.class) {
        return Err(Refusal::new(400, 6, format!("Метод {function} не найден")));
    } else if let Some(unknown) = moments.keys().find(|name| !known.contains(name)) {
        return Err(Refusal::unsupported(unknown));
    }
    let moment = |name, default| moments.get(name).copied().unwrap_or(default);
    let (at, start, end) =
        (moment("Period", LAST_MOMENT), moment("StartPeriod", ""), moment("EndPeriod", LAST_MOMENT));
    Ok(match function {
        "Balance" => register.totals(function, at, at),
        "SliceLast" => register.slice_last(at),
        "RecordsWithExtDimensions" => {
            let lines = register
                .lines()
                .into_iter()
                .filter(|line| (Some(start)..=Some(end)).contains(&line.row.get("Period")));
            lines.map(|line| with_ext_dimensions(register.row(line), line)).collect()
        }
        _ => register.totals(function, start, end),
    })
}

fn with_ext_dimensions(mut row: VirtualRow, line: Line) -> VirtualRow {
    for (side, slot) in
        ["", "Dr", "Cr"].into_iter().flat_map(|side| (1..=SLOTS).map(move |slot| (side, slot)))
    {
        let value = format!("ExtDimension{side}{slot}");
        for name in [format!("ExtDimensionType{side}{slot}_Key"), format!("{value}_Type"), value] {
            row.extend(line.row.get(&name).map(|text| (name.clone(), text.to_owned())));
        }
    }
    row
}

/// `call` is the function with its arguments.
pub(super) fn answer(
    base: &Base,
    table: &Table,
    call: &str,
    request: &Request,
    behaviour: &Behaviour,
) -> Outcome {
    let (function, arguments) = call.split_at(call.find('(').unwrap_or(call.len()));
    let in_path = if arguments.len() > 2 { syntax::key(arguments)? } else { Vec::new() };
    let mut arguments: HashMap<_, _> =
        in_path.iter().map(|(name, value)| (name.unwrap_or_default(), value.text())).collect();
    for (name, value) in request.options.iter().filter(|(name, _)| !name.starts_with('$')) {
        arguments.insert(name, value.trim_start_matches("datetime").trim_matches('\''));
    }
    let layout = Register { base, table, keeps: &|_| true }.layout();
    let texts = arguments.remove("Condition").into_iter().chain(request.option("$filter"));
    let mut condition = ALWAYS;
    for text in texts {
        let parsed = Scope { config: &base.config, layout }.filter(&syntax::filter(text)?, "")?;
        condition = match behaviour.recorder_filter {
            RecorderFilter::Fails if text.contains("Recorder") => {
                return Err(Refusal::new(500, -1, "Ошибка при выполнении запроса"));
            }
            RecorderFilter::FindsNothing if text.contains("Recorder") => Condition::Either(Vec::new()),
            _ => Condition::All(vec![condition, parsed]),
        };
    }
    let top = arguments.remove("Top").and_then(|top| top.parse().ok()).or(options::number(request, "$top")?);
    arguments.remove("Order");
    let mut rows = rows(base, table, function, &arguments, &|line| condition.holds(line))?;
    // `$top` cuts the reply, and not the work.
    if exceeds(rows.len(), behaviour.max_virtual_rows) {
        return Err(Refusal::new(500, -1, behaviour.memory_message));
    }
    // The order is never the same twice, so in both behaviours a page has arbitrary rows.
    Rng::with_seed(base.version ^ request.query().len() as u64).shuffle(&mut rows);
    match (options::number(request, "$skip")?, behaviour.virtual_paging) {
        (Some(_), VirtualPaging::Refused) => {
            return Err(Refusal::bad_option("Параметр $skip не поддерживается"));
        }
        (skip, _) => drop(rows.drain(..skip.unwrap_or(0).min(rows.len()))),
    }
    rows.truncate(top.unwrap_or(usize::MAX));
    Ok(Reply::new(200, XML, write(&format!("StandardODATA.{}_{function}", table.object.name), &rows)))
}

fn write(row_type: &str, rows: &[VirtualRow]) -> String {
    let mut out = format!(
        "<d:Result xmlns:d=\"{DATA_SERVICES}\" xmlns:m=\"{DATA_SERVICES}/metadata\" m:type=\"Collection({row_type})\">\n"
    );
    for row in rows {
        out += &format!("\t<d:element m:type=\"{row_type}\">\n");
        out.extend(row.iter().map(|(name, value)| format!("\t\t<d:{name}>{}</d:{name}>\n", escape(value))));
        if row.contains_key("AccountDr_Key") && !row.contains_key("ExtDimensionDr3") {
            out += "\t\t<d:ExtDimensionDr3 m:null=\"true\"/><d:ExtDimensionTypeDr3_Key m:null=\"true\"/>\n";
        }
        out += "\t</d:element>\n";
    }
    out + "</d:Result>"
}
