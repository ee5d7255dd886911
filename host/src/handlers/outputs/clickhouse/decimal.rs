//! From PostgreSQL's binary `numeric` to ClickHouse's `Decimal`, with every digit. No I/O.

const POSITIVE: u16 = 0;
const NEGATIVE: u16 = 0x4000;

/// Four words of a header, and then digits to the base 10,000.
pub struct Numeric<'a>(pub &'a [u8]);

/// How many bytes ClickHouse takes for this many digits.
pub fn width(precision: i32) -> usize {
    match precision {
        ..=9 => 4,
        10..=18 => 8,
        19..=38 => 16,
        _ => 32,
    }
}

impl Numeric<'_> {
    fn word(&self, at: usize) -> u16 {
        self.0.get(2 * at..2 * at + 2).map_or(0, |word| u16::from_be_bytes([word[0], word[1]]))
    }

    /// Each group of four digits, with the power of ten of its last digit.
    fn groups(&self) -> impl Iterator<Item = (u64, i32)> {
        let weight = i32::from(self.word(1) as i16);
        (0..self.word(0)).map(move |at| (self.word(4 + usize::from(at)).into(), 4 * (weight - i32::from(at))))
    }

    /// The number multiplied by ten to the power of `scale`, from its lowest byte. `None` if a digit would be lost.
    pub fn scaled(&self, precision: i32, scale: i32) -> Option<[u8; 32]> {
        let sign = Some(self.word(2)).filter(|sign| [POSITIVE, NEGATIVE].contains(sign))?;
        let (mut limbs, mut lowest_power) = ([0u64; 4], None);
        for (mut group, power) in self.groups().filter(|(group, _)| *group != 0) {
            let power = power + scale;
            if power + group.ilog10() as i32 >= precision {
                return None;
            }
            if power < 0 {
                let divisor =
                    10u64.checked_pow(power.unsigned_abs()).filter(|divisor| group % divisor == 0)?;
                group /= divisor;
            }
            let power = power.max(0);
            shift_and_add(&mut limbs, lowest_power.replace(power).map_or(0, |before| before - power), group);
        }
        shift_and_add(&mut limbs, lowest_power.unwrap_or(0), 0);
        if sign == NEGATIVE {
            limbs = limbs.map(|limb| !limb);
            shift_and_add(&mut limbs, 0, 1);
        }
        let mut bytes = [0; 32];
        bytes.chunks_mut(8).zip(limbs).for_each(|(bytes, limb)| bytes.copy_from_slice(&limb.to_le_bytes()));
        Some(bytes)
    }

    /// For an error.
    pub fn text(&self) -> String {
        let sign = match self.word(2) {
            POSITIVE => "",
            NEGATIVE => "-",
            _ => return "NaN or infinity".to_owned(),
        };
        let digits = String::from_iter(self.groups().map(|(group, _)| format!("{group:04}")));
        let (digits, power) =
            (digits.trim_start_matches('0'), self.groups().last().map_or(0, |(_, power)| power));
        let (first, rest) = digits.split_at_checked(1).unwrap_or(("0", ""));
        let fraction = format!(".{rest}");
        format!(
            "{sign}{first}{}e{}",
            fraction.trim_end_matches('0').trim_end_matches('.'),
            power + rest.len() as i32
        )
    }
}

/// Multiplies by ten to the power of `places`, and adds.
fn shift_and_add(limbs: &mut [u64; 4], mut places: i32, addend: u64) {
    loop {
        let step = places.clamp(0, 19);
        places -= step;
        let mut carry = if places > 0 { 0 } else { u128::from(addend) };
        for limb in limbs.iter_mut() {
            carry += u128::from(*limb) * u128::from(10u64.pow(step.unsigned_abs()));
            (*limb, carry) = (carry as u64, carry >> 64);
        }
        if places <= 0 {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::copy::{self, Decimal};

    fn binary(text: &str) -> Vec<u8> {
        let mut field = Vec::new();
        copy::numeric(&mut field, Decimal::parse(text).unwrap());
        field.split_off(4)
    }

    fn scaled(text: &str, precision: i32, scale: i32) -> Option<i128> {
        Numeric(&binary(text))
            .scaled(precision, scale)
            .map(|bytes| i128::from_le_bytes(*bytes.first_chunk().unwrap()))
    }

    #[test]
    fn a_number_fits_only_with_all_its_digits() {
        for (text, precision, scale, expected) in [
            ("0", 1, 0, Some(0)),
            ("999.99", 5, 2, Some(99_999)),
            ("1000", 5, 2, None),
            ("-0.01", 5, 2, Some(-1)),
            ("0.001", 5, 2, None),
            ("1.2300000", 5, 2, Some(123)),
            ("1e-300", 38, 10, None),
            ("1e27", 38, 10, Some(10i128.pow(37))),
            ("1e28", 38, 10, None),
        ] {
            assert_eq!(scaled(text, precision, scale), expected, "{text}");
        }
        assert_eq!(
            ["-12345.678", "0.00005", "1e80"].map(|text| Numeric(&binary(text)).text()),
            ["-1.2345678e4", "5e-5", "1e80"]
        );
    }

    proptest! {
        #[test]
        fn any_number_of_38_digits_keeps_them(number in -(10i128.pow(38) - 1)..10i128.pow(38), zeros in 0..38u32, scale in 0..=38) {
            let number = number - number % 10i128.pow(zeros);
            prop_assert_eq!(scaled(&format!("{number}e-{scale}"), 38, scale), Some(number));
        }
    }
}
