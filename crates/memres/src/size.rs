use std::fmt;
use std::str::FromStr;

const UNITS: [(&str, u128); 9] = [
    ("B", 1),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("kB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
];

/// A number of bytes, read from and shown as text such as `1.5 GiB`.
///
/// The units are B, KiB, MiB, GiB and TiB, and the decimal kB, MB, GB and TB, in any letter case. A bare number is
/// bytes.
///
/// ```
/// assert_eq!("1.5 gib".parse(), Ok(memres::Size(3 << 29)));
/// assert_eq!(memres::Size(3 << 29).to_string(), "1.50 GiB");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub usize);

/// Text that is not a [`Size`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SizeError {
    /// It is not a number followed by a unit.
    #[error("`{0}` is not a size: write a number and one of B, KiB, MiB, GiB, TiB, kB, MB, GB, TB, as in 1.5GiB")]
    Malformed(String),
    /// It does not fit in an address space.
    #[error("`{0}` is too large a size")]
    TooLarge(String),
}

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let text = text.trim();
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let unit = if unit.is_empty() { "B" } else { unit.trim_start() };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let scale = UNITS.iter().find(|known| known.0.eq_ignore_ascii_case(unit)).map(|known| known.1);
        // A fraction of a byte is more likely a forgotten unit or a thousands separator.
        let is_sound = |scale: &u128| {
            number.contains(|c: char| c.is_ascii_digit())
                && !fraction.contains('.')
                && (*scale > 1 || fraction.is_empty())
        };
        let scale = scale.filter(is_sound).ok_or_else(|| SizeError::Malformed(text.into()))?;
        let fraction = &fraction[..fraction.len().min(15)];
        let digits = format!("{whole}{fraction}").parse::<u128>().ok();
        let bytes = digits.and_then(|digits| digits.checked_mul(scale)).map(|n| n / 10u128.pow(fraction.len() as u32));
        let bytes = bytes.and_then(|bytes| isize::try_from(bytes).ok());
        bytes.map(|bytes| Self(bytes as usize)).ok_or_else(|| SizeError::TooLarge(text.into()))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS[1..5].iter().rfind(|unit| self.0 as u128 >= unit.1) {
            Some((unit, scale)) => f.pad(&format!("{:.2} {unit}", self.0 as f64 / *scale as f64)),
            None => f.pad(&format!("{} B", self.0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn sizes_are_read_exactly() {
        for (text, bytes) in [("0", 0), (" 7 b ", 7), ("8GiB", 8 << 30), (".5kib", 512), ("2.3 GB", 2_300_000_000)] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in ["", "GiB", ".", "1.5", "1.2.3MB", "-1", "8G", "1,024", "1e9"] {
            assert_matches!(text.parse::<Size>(), Err(SizeError::Malformed(_)), "{text}");
        }
        for text in ["9999999999TiB", "18446744073709551615", &"9".repeat(50)] {
            assert_matches!(text.parse::<Size>(), Err(SizeError::TooLarge(_)), "{text}");
        }
    }
}
