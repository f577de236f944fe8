//! The reference of a kind's fields, from its CRD.

use drover_e2e::Json;
use serde_json::Value;

use super::table;

pub(super) fn purpose(crd: &Value) -> &str {
    crd.text("/spec/versions/0/schema/openAPIV3Schema/description")
}

pub(super) fn page(crd: &Value) -> String {
    let (names, version) = (crd.at("/spec/names"), crd.at("/spec/versions/0"));
    let schema = version.at("/schema/openAPIV3Schema");
    let short_names = names.list("/shortNames").iter();
    let short_names = String::from_iter(short_names.map(|it| format!(" or `{}`", it.text(""))));
    let mut page = format!(
        "# {}\n\n{}\n\nIts `apiVersion` is `{}/{}`. kubectl calls it `{}`{short_names}.\n",
        names.text("/kind"),
        purpose(crd),
        crd.text("/spec/group"),
        version.text("/name"),
        names.text("/plural"),
    );
    for part in ["spec", "status"] {
        add_sections(&mut page, part, &schema["properties"][part], "##");
    }
    page
}

/// Adds a section for the object at `path`, and one for each object within it.
fn add_sections(page: &mut String, path: &str, schema: &Value, level: &str) {
    let Some(fields) = schema["properties"].as_object() else {
        return;
    };
    let rows = fields.iter().map(|(name, field)| {
        let is_required = schema.list("/required").iter().any(|it| it == name);
        let type_ = type_name(field) + if is_required { ", required" } else { "" };
        let name = match element(field)["properties"] {
            Value::Null => format!("`{name}`"),
            _ => format!(
                "[`{name}`](#{})",
                format!("{path}{name}").replace('.', "").to_lowercase()
            ),
        };
        [name, type_, description(field)]
    });
    *page += &format!(
        "\n{level} {path}\n{}",
        table(["Field", "Type", "Description"], rows)
    );
    for (name, field) in fields {
        add_sections(page, &format!("{path}.{name}"), element(field), "###");
    }
}

/// Returns the schema of a list's items or a map's values, or else `field` itself.
fn element(field: &Value) -> &Value {
    let inner = [&field["items"], &field["additionalProperties"]];
    inner.into_iter().find(|it| it.is_object()).unwrap_or(field)
}

fn type_name(field: &Value) -> String {
    match field.text("/type") {
        _ if field["x-kubernetes-int-or-string"] == true => "integer or string".into(),
        _ if field["format"] == "date-time" => "time".into(),
        "array" => format!("list of {}", type_name(&field["items"])),
        "object" if field["additionalProperties"].is_object() => {
            format!("map of {}", type_name(element(field)))
        }
        "" => "any".into(),
        type_ => type_.into(),
    }
}

/// Returns a field's description, followed by the rules of its schema.
fn description(field: &Value) -> String {
    let mut text = field.text("/description").to_owned();
    let values = field
        .list("/enum")
        .iter()
        .filter_map(Value::as_str)
        .filter(|it| !it.is_empty());
    let values = Vec::from_iter(values.map(|it| format!("`{it}`")));
    if !values.is_empty() {
        text += &format!(" Values: {}.", values.join(", "));
    }
    for (keyword, label) in [
        ("default", "Default"),
        ("minimum", "Minimum"),
        ("maximum", "Maximum"),
        ("maxItems", "Maximum items"),
        ("maxLength", "Maximum length"),
    ] {
        match &field[keyword] {
            Value::Null => {}
            // The bounds of an integer are stored as floating-point numbers.
            Value::Number(number) => {
                text += &format!(" {label}: `{}`.", number.as_f64().unwrap_or_default())
            }
            value => text += &format!(" {label}: `{value}`."),
        }
    }
    text
}
