//! PostgreSQL's binary `COPY` format. Each function appends to a buffer and allocates nothing else.

use std::ops::RangeInclusive;

use chrono::NaiveDateTime;

use super::table::ColumnType;

pub const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const TRAILER: &[u8] = &[0xff, 0xff];

/// From 1970 to 2000, where PostgreSQL's timestamps begin.
pub const EPOCH_MICROS: i64 = 946_684_800_000_000;
/// Far beyond any source's numbers, and well within `numeric`.
const MAX_EXPONENT: i64 = 1000;

pub fn row(out: &mut Vec<u8>, fields: usize) {
    out.extend_from_slice(&(fields as i16).to_be_bytes());
}

#[inline]
pub fn null(out: &mut Vec<u8>) {
    out.extend_from_slice(&(-1i32).to_be_bytes());
}

/// A field whose binary form is `value` itself: text, bytea, uuid, a big-endian integer.
#[inline]
pub fn bytes(out: &mut Vec<u8>, value: &[u8]) {
    out.extend_from_slice(&(value.len() as i32).to_be_bytes());
    out.extend_from_slice(value);
}

pub fn optional_text(out: &mut Vec<u8>, value: Option<&str>) {
    match value {
        Some(text) => bytes(out, text.as_bytes()),
        None => null(out),
    }
}

#[inline]
pub fn boolean(out: &mut Vec<u8>, value: bool) {
    bytes(out, &[u8::from(value)]);
}

pub fn timestamp(out: &mut Vec<u8>, value: NaiveDateTime) {
    bytes(out, &(value.and_utc().timestamp_micros() - EPOCH_MICROS).to_be_bytes());
}

pub fn jsonb(out: &mut Vec<u8>, json: &str) {
    sized(out, |out| {
        out.push(1);
        out.extend_from_slice(json.as_bytes());
    });
}

/// What comes before the elements of an array of one dimension, which may hold NULLs.
pub fn array_head(out: &mut Vec<u8>, element_oid: u32, count: usize) {
    for word in [1, 1, element_oid, count as u32, 1] {
        out.extend_from_slice(&word.to_be_bytes());
    }
}

pub fn text_array(out: &mut Vec<u8>, items: &[String]) {
    sized(out, |out| {
        array_head(out, ColumnType::Text.oids().0, items.len());
        for item in items {
            bytes(out, item.as_bytes());
        }
    });
}

fn sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    write(out);
    let size = (out.len() - start - 4) as i32;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
}

/// The first field of `bytes` with its length, and what follows it.
#[inline]
fn split_field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.split_at_checked(4 + i32::from_be_bytes(*bytes.first_chunk()?).max(0) as usize)
}

pub fn rows(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (count, fields) = bytes.split_first_chunk()?;
        let after = (0..u16::from_be_bytes(*count)).try_fold(fields, |rest, _| Some(split_field(rest)?.1))?;
        bytes.split_off(..bytes.len() - after.len())
    })
}

/// A row's fields, each with its length.
pub fn fields(row: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(row.get(2..).and_then(split_field), |(_, rest)| split_field(rest))
        .map(|(field, _)| field)
}

/// The values of a row's fields, without their lengths. NULL is `None`.
pub fn values(row: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    fields(row).map(|field| field.get(4..).filter(|_| field != (-1i32).to_be_bytes()))
}

/// The rows that the server may be holding in memory. In a binary `COPY` it writes them out a thousand
/// at a time whatever their size, or when the statement ends.
#[derive(Default)]
pub struct Buffered {
    rows: usize,
    bytes: usize,
}

impl Buffered {
    const SERVER_ROWS: usize = 1000;
    const MAX_BYTES: usize = 4 << 20;

    /// Counts a row. True if the statement must end after it, and a new one take the rest.
    #[inline]
    pub fn is_full_after(&mut self, row_bytes: usize) -> bool {
        self.rows += usize::from(row_bytes > 0);
        self.bytes += row_bytes;
        let is_full = self.bytes >= Self::MAX_BYTES;
        if is_full || self.rows == Self::SERVER_ROWS {
            *self = Self::default();
        }
        is_full
    }
}

/// A decimal number, borrowed from its text so that no digit passes through a float.
#[derive(Debug, Clone, Copy)]
pub struct Decimal<'a> {
    negative: bool,
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: i64,
}

impl<'a> Decimal<'a> {
    pub const ZERO: Self = Self { negative: false, whole: b"0", fraction: b"", exponent: 0 };

    pub fn parse(text: &'a str) -> Option<Self> {
        let (negative, unsigned) = match text.strip_prefix('-') {
            Some(rest) => (true, rest),
            None => (false, text.strip_prefix('+').unwrap_or(text)),
        };
        let (mantissa, exponent) = match unsigned.bytes().position(|byte| matches!(byte, b'e' | b'E')) {
            Some(at) => (&unsigned[..at], i64::from(unsigned[at + 1..].parse::<i16>().ok()?)),
            None => (unsigned, 0),
        };
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = (whole.len() + fraction.len()) as i64;
        let is_valid = (1..=MAX_EXPONENT).contains(&digits)
            && exponent.abs() <= MAX_EXPONENT
            && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
        is_valid.then_some(Self {
            negative,
            whole: whole.as_bytes(),
            fraction: fraction.as_bytes(),
            exponent,
        })
    }

    /// The digit that stands for ten to the given power.
    fn digit(&self, power: i64) -> u8 {
        let from_point = power - self.exponent;
        let digit = if from_point >= 0 {
            self.whole.len().checked_sub(from_point as usize + 1).map(|at| &self.whole[at])
        } else {
            self.fraction.get((-from_point - 1) as usize)
        };
        digit.map_or(0, |digit| digit - b'0')
    }

    /// The powers of the lowest and the highest digit that is not zero.
    fn span(&self) -> Option<(i64, i64)> {
        let mut powers = self.exponent - self.fraction.len() as i64..self.exponent + self.whole.len() as i64;
        let lowest = powers.find(|&power| self.digit(power) != 0)?;
        Some((lowest, powers.rfind(|&power| self.digit(power) != 0).unwrap_or(lowest)))
    }

    /// The powers of 10,000, PostgreSQL's base, that the number spans. Zero spans none.
    pub fn groups(&self) -> RangeInclusive<i64> {
        let (lowest, highest) = self.span().unwrap_or((4, 0));
        lowest.div_euclid(4)..=highest.div_euclid(4)
    }

    /// The shortest plain spelling, which is also what PostgreSQL prints after `trim_scale`.
    pub fn canonical(&self) -> String {
        let Some((lowest, highest)) = self.span() else { return "0".to_owned() };
        let mut text = String::from(if self.negative { "-" } else { "" });
        for power in (lowest.min(0)..=highest.max(0)).rev() {
            if power == -1 {
                text.push('.');
            }
            text.push(char::from(b'0' + self.digit(power)));
        }
        text
    }
}

pub fn numeric(out: &mut Vec<u8>, value: Decimal<'_>) {
    let groups = value.groups();
    let (count, weight) = (groups.end() - groups.start() + 1, *groups.end());
    let sign = if value.negative && count > 0 { 0x4000 } else { 0 };
    let scale = (value.fraction.len() as i64 - value.exponent).max(0);
    let digits = groups
        .rev()
        .map(|group| (0..4).rev().fold(0, |sum, place| sum * 10 + i64::from(value.digit(group * 4 + place))));
    sized(out, |out| {
        for word in [count, weight, sign, scale].into_iter().chain(digits) {
            out.extend_from_slice(&(word as i16).to_be_bytes());
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_become_base_ten_thousand_digits() {
        for (text, words) in [
            ("0", vec![0, 0, 0, 0]),
            ("-0.00", vec![0, 0, 0, 2]),
            ("12345.678", vec![3, 1, 0, 3, 1, 2345, 6780]),
            ("-0.00001", vec![1, -2, 0x4000, 5, 1000]),
            ("1.5E+8", vec![2, 2, 0, 0, 1, 5000]),
        ] {
            let mut out = Vec::new();
            numeric(&mut out, Decimal::parse(text).unwrap());
            let found: Vec<_> =
                out[4..].chunks(2).map(|word| i16::from_be_bytes([word[0], word[1]])).collect();
            assert_eq!(found, words, "{text}");
        }
    }

    #[test]
    fn only_large_rows_end_a_statement() {
        let ends = |sizes: &[usize]| {
            let mut buffered = Buffered::default();
            sizes.iter().cycle().take(100_000).filter(|size| buffered.is_full_after(**size)).count()
        };
        assert_eq!((ends(&[4000]), ends(&[1 << 20])), (0, 25_000));
        // A row that was left out has no bytes, and the server never counts it.
        assert_eq!(ends(&[&[0; 999][..], &[1 << 20]].concat()), 25);
    }

    #[test]
    fn only_decimals_are_decimals() {
        for text in ["", "-", ".", "1,5", "1 000", "NaN", "INF", "1e", "1e9999", "1.2.3", "--1", "１"] {
            assert!(Decimal::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn equal_numbers_have_one_canonical_spelling() {
        for (text, canonical) in [("001.500", "1.5"), ("-0.0", "0"), ("12e2", "1200"), ("-.05", "-0.05")] {
            assert_eq!(Decimal::parse(text).unwrap().canonical(), canonical);
        }
    }
}
