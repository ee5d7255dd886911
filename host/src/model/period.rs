//! The date bounds of a load. People give them inclusive; inside they are half-open.

use std::fmt;
use std::str::FromStr;

use chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike};
use serde::{Deserialize, Serialize};

const FORMS: &str =
    "write 2026-06-30, 30.06.2026, \"2026-06-30 18:00:00\", or a time back from now such as 3d, 2w or 12h";
/// 1C's calendar.
const YEARS: std::ops::RangeInclusive<i32> = 1..=3999;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bound {
    /// Covers its whole day.
    Day(NaiveDate),
    Time(NaiveDateTime),
    DaysBack(u16),
    HoursBack(u16),
}

impl FromStr for Bound {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let back = |unit| text.strip_suffix(unit)?.trim_end().parse::<u16>().ok();
        let relative = back('d')
            .map(Self::DaysBack)
            .or_else(|| back('w')?.checked_mul(7).map(Self::DaysBack))
            .or_else(|| back('h').map(Self::HoursBack));
        relative.or_else(|| absolute(text)).ok_or_else(|| format!("{text:?} is not a date: {FORMS}"))
    }
}

fn absolute(text: &str) -> Option<Bound> {
    let (date, time) =
        text.split_once(['T', ' ']).map_or((text, None), |(date, time)| (date, Some(time.trim())));
    // A short year would be taken for one of the first century.
    let (format, year) = if date.contains('.') {
        ("%d.%m.%Y", date.rsplit('.').next()?)
    } else {
        ("%Y-%m-%d", date.split('-').next()?)
    };
    let date = NaiveDate::parse_from_str(date, format)
        .ok()
        .filter(|date| year.len() == 4 && YEARS.contains(&date.year()))?;
    let Some(time) = time else { return Some(Bound::Day(date)) };
    let time =
        ["%H:%M:%S", "%H:%M"].iter().find_map(|format| NaiveTime::parse_from_str(time, format).ok())?;
    Some(Bound::Time(date.and_time(time.with_nanosecond(0)?)))
}

impl Bound {
    pub fn start(self, now: NaiveDateTime) -> NaiveDateTime {
        self.span(now).0
    }

    /// The first moment that it covers, and the first after it.
    fn span(self, now: NaiveDateTime) -> (NaiveDateTime, NaiveDateTime) {
        let day = |date: NaiveDate| (date.and_time(NaiveTime::MIN), TimeDelta::days(1));
        let second = |time: NaiveDateTime| (time.with_nanosecond(0).unwrap_or(time), TimeDelta::seconds(1));
        let (start, length) = match self {
            Self::Day(date) => day(date),
            Self::Time(time) => second(time),
            Self::DaysBack(days) => day(now.date() - TimeDelta::days(days.into())),
            Self::HoursBack(hours) => second(now - TimeDelta::hours(hours.into())),
        };
        (start, start + length)
    }
}

/// Bounds as they were given.
#[derive(Debug, Clone, Default)]
pub struct Bounds {
    /// By its 1C name or its column's; `None` is the object's own date.
    pub field: Option<String>,
    pub from: Option<Bound>,
    pub to: Option<Bound>,
}

/// Bounds fixed in time. With neither of them it is the whole object.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub field: Option<String>,
    pub from: Option<NaiveDateTime>,
    /// The first moment outside.
    pub until: Option<NaiveDateTime>,
}

impl Bounds {
    pub fn at(&self, now: NaiveDateTime) -> Result<Period, String> {
        let period = Period {
            field: self.field.clone(),
            from: self.from.map(|bound| bound.span(now).0),
            until: self.to.map(|bound| bound.span(now).1),
        };
        match (period.from, period.until) {
            (Some(from), Some(until)) if from >= until => {
                Err(format!("the bounds are reversed ({period}): swap `from` and `to`"))
            }
            _ => Ok(period),
        }
    }
}

impl Period {
    pub fn is_whole(&self) -> bool {
        self.from.is_none() && self.until.is_none()
    }
}

impl fmt::Display for Period {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.from, self.until.map(|until| until - TimeDelta::seconds(1))) {
            (None, None) => write!(out, "whole"),
            (Some(from), None) => write!(out, "from {from}"),
            (None, Some(to)) => write!(out, "to {to}"),
            (Some(from), Some(to)) => write!(out, "from {from} to {to}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn period(from: &str, to: &str) -> Result<String, String> {
        let bound = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose();
        let bounds = Bounds { field: None, from: bound(from)?, to: bound(to)? };
        Ok(bounds.at("2026-07-10T15:20:30.5".parse().unwrap())?.to_string())
    }

    #[test]
    fn bounds_are_inclusive_and_a_bare_date_covers_its_day() {
        for (from, to, expected) in [
            ("", "", "whole"),
            ("2026-06-30", "30.06.2026", "from 2026-06-30 00:00:00 to 2026-06-30 23:59:59"),
            (" 1.6.2026 9:00 ", "2026-06-01T09:00:00", "from 2026-06-01 09:00:00 to 2026-06-01 09:00:00"),
            ("3d", "1d", "from 2026-07-07 00:00:00 to 2026-07-09 23:59:59"),
            ("2w", "", "from 2026-06-26 00:00:00"),
            ("", "12h", "to 2026-07-10 03:20:30"),
        ] {
            assert_eq!(period(from, to).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn ambiguous_dates_and_reversed_bounds_are_refused() {
        for text in [
            "30.06.26",
            "26-06-30",
            "06/07/2026",
            "2026-02-30",
            "9999-01-01",
            "2026-06-30T10:00:00Z",
            "-3d",
            "3m",
        ] {
            assert!(period(text, "").unwrap_err().contains("is not a date"), "{text}");
        }
        for (from, to) in [("2026-07-01", "2026-06-30"), ("1d", "3d")] {
            assert!(period(from, to).unwrap_err().contains("reversed"));
        }
    }
}
