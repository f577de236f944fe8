//! Resource quantities, parsed so that different notations of one value compare equal.

use serde_json::Value;

/// Parses a quantity into billionths of a unit, rounding up as Kubernetes does. Returns `None` if
/// `text` is not a quantity or is too large.
///
/// ```
/// use drover_core::quantity::nanos;
///
/// assert_eq!(nanos("1500m"), nanos("1.5"));
/// assert!(nanos("1Gi") > nanos("1G"));
/// ```
pub fn nanos(text: &str) -> Option<i128> {
    let (sign, text) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let suffix_start = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, suffix) = text.split_at(suffix_start.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let (power_of_two, power_of_ten) = parse_suffix(suffix)?;
    let digits = digits.checked_mul(1 << power_of_two)?;
    // The exponent converts to billionths, and puts back the decimal point that `digits` lacks.
    let exponent = 9 + power_of_ten - i32::try_from(fraction.len()).ok()?;
    let scale = 10_u128.checked_pow(exponent.unsigned_abs())?;
    let amount = if exponent < 0 {
        digits.div_ceil(scale)
    } else {
        digits.checked_mul(scale)?
    };
    Some(sign * i128::try_from(amount).ok()?)
}

/// Returns the power of two and the power of ten by which a suffix multiplies a number.
fn parse_suffix(suffix: &str) -> Option<(i32, i32)> {
    // The position counts from 1.
    let position_in = |units: [&str; 6]| {
        (1..)
            .zip(units)
            .find(|(_, unit)| *unit == suffix)
            .map(|(position, _)| position)
    };
    Some(match suffix {
        "" => (0, 0),
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        _ if suffix.ends_with('i') => (10 * position_in(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])?, 0),
        _ if suffix.len() == 1 => (0, 3 * position_in(["k", "M", "G", "T", "P", "E"])?),
        _ => {
            let exponent: i8 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
            (0, exponent.into())
        }
    })
}

/// Works like [`nanos`] for a quantity in a manifest, where it may be a string or a number.
pub fn of_json(quantity: &Value) -> Option<i128> {
    match quantity {
        Value::String(text) => nanos(text),
        other => nanos(&other.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::nanos;

    #[test]
    fn every_notation_is_parsed() {
        const ONE: i128 = 1_000_000_000;
        let amounts = [
            ("2", 2 * ONE),
            (".5", ONE / 2),
            ("-250m", -ONE / 4),
            ("1.5Ki", 1536 * ONE),
            ("1e3", 1000 * ONE),
            ("1E", ONE.pow(3)),
            ("0.1n", 1),
        ];
        for (text, amount) in amounts {
            assert_eq!(nanos(text), Some(amount), "{text}");
        }
        for bad in ["", "Mi", "1.2.3", "1K", "1 ", "--1", "1e99", "1é"] {
            assert_eq!(nanos(bad), None, "{bad}");
        }
    }
}
