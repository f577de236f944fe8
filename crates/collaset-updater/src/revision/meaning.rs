//! Templates that differ only in spelling must compare equal, or pods are replaced for nothing.

use drover_runtime::template::{Object, PodTemplate};
use serde_json::Value;

/// Fields that hold a quantity for each resource.
const QUANTITY_MAPS: [&str; 3] = ["limits", "requests", "overhead"];
/// Objects that mean nothing when empty. Many do mean something, such as `emptyDir`.
const VOID_WHEN_EMPTY: [&str; 5] = ["resources", "limits", "requests", "overhead", "nodeSelector"];

/// `template` without nulls and empty lists, and with one spelling for each quantity. It is for
/// comparing only, and no longer fit to send.
pub(super) fn of(mut template: PodTemplate) -> PodTemplate {
    template.containers.iter_mut().chain([&mut template.spec]).for_each(normalize);
    template
}

fn normalize(object: &mut Object) {
    object.retain(|key, value| {
        match value {
            Value::Object(fields) => {
                normalize(fields);
                fields.values_mut().filter(|_| QUANTITY_MAPS.contains(&&**key)).for_each(respell);
                return !(fields.is_empty() && VOID_WHEN_EMPTY.contains(&&**key));
            }
            Value::Array(items) => {
                items.iter_mut().filter_map(Value::as_object_mut).for_each(normalize);
                return !items.is_empty();
            }
            _ if key == "sizeLimit" || key == "divisor" => respell(value),
            _ => {}
        }
        !value.is_null()
    });
}

fn respell(quantity: &mut Value) {
    if let Some(nanos) = nanos(&quantity.as_str().map_or_else(|| quantity.to_string(), str::to_owned)) {
        *quantity = format!("{nanos}n").into();
    }
}

/// The exact value in billionths. `kube_quantity` goes through floating point, so it cannot be used
/// to test for equality.
fn nanos(quantity: &str) -> Option<i128> {
    let end = quantity.find(|c: char| !c.is_ascii_digit() && !"+-.".contains(c)).unwrap_or(quantity.len());
    let (number, suffix) = quantity.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let position =
        |units: &[&str]| units.iter().position(|unit| *unit == suffix).map(|position| position as u32);
    let binary = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
    let decimal = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]);
    let (factor, exponent) = match (binary, decimal) {
        (Some(position), _) => (1024_i128.pow(position + 1), 9),
        (_, Some(position)) => (1, position * 3),
        _ => (1, 9_u32.checked_add_signed(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?),
    };
    let scaled = format!("{whole}{fraction}")
        .parse::<i128>()
        .ok()?
        .checked_mul(factor)?
        .checked_mul(10_i128.checked_pow(exponent)?)?;
    let divisor = 10_i128.checked_pow(fraction.len().try_into().ok()?)?;
    (scaled % divisor == 0).then(|| scaled / divisor)
}

#[cfg(test)]
mod tests {
    use super::nanos;

    #[test]
    fn quantities_compare_by_value() {
        for (left, right) in
            [("1", "1000m"), ("0.5Gi", "512Mi"), ("1e3", "1k"), (".1", "100m"), ("1E", "1e18")]
        {
            assert!(nanos(left).is_some() && nanos(left) == nanos(right), "{left} and {right}");
        }
        assert_ne!(nanos("1G"), nanos("1Gi"));
        for bad in ["", "Mi", "1x", "1.2.3", "1e999", "é"] {
            assert_eq!(nanos(bad), None, "{bad}");
        }
    }
}
