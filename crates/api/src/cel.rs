//! CEL validation rules that refuse an invalid new value, but still accept one that is already stored.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, ValidationRule,
};
use schemars::Schema;
use serde_json::json;

/// For `#[schemars(transform)]` on a string that goes into a label.
pub fn label_value(field: &mut Schema) {
    require(
        field,
        "self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')",
        "must be a label value: up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end",
    );
}

/// For `#[schemars(transform)]` on an `IntOrString` that is a count or a share.
pub fn number_or_percent(field: &mut Schema) {
    require(
        field,
        "(type(self) == int ? self >= 0 : self.matches('^[0-9]+%$'))",
        "must be a number or a percentage such as 25%, and not negative",
    );
}

/// For `#[schemars(transform)]` on a string that must be empty or one of at least two `values`.
pub fn one_of(values: &'static [&'static str]) -> impl FnMut(&mut Schema) {
    move |field| {
        let (condition, message) = choice(values);
        require(field, &condition, &message);
    }
}

/// Like [`one_of`], in an item of a list without keys, where a rule cannot see the old value. The API server
/// leaves a stored value alone while the list is unchanged, but before Kubernetes 1.33 not in a status write.
pub fn one_of_in_list(values: &'static [&'static str]) -> impl FnMut(&mut Schema) {
    move |field| {
        let (condition, message) = choice(values);
        field.insert(
            "x-kubernetes-validations".into(),
            json!([{"rule": condition, "message": message}]),
        );
    }
}

/// The CEL condition and the message for a choice between `values`. The condition uses `==` because, in a list
/// without a length limit, `in` would exceed a rule's cost budget.
fn choice(values: &[&str]) -> (String, String) {
    let tests: Vec<_> = [""]
        .iter()
        .chain(values)
        .map(|value| format!("self == '{value}'"))
        .collect();
    let (last, others) = values.split_last().unwrap_or((&"", &[]));
    (
        tests.join(" || "),
        format!("must be {} or {last}", others.join(", ")),
    )
}

/// The condition that `self` has the characters and the length of an object's name.
pub const IS_NAME: &str = "self.matches('^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$')";

/// Refuses a new or changed value of `field` unless `condition` holds.
pub fn require(field: &mut Schema, condition: &str, message: &str) {
    let rule = format!("{condition} || (oldSelf.hasValue() && oldSelf.value() == self)");
    field.insert(
        "x-kubernetes-validations".into(),
        json!([with_optional_old_self(rule, message)]),
    );
}

/// Refuses the creation of an object unless `condition` holds. It is for the name, which cannot change.
pub fn require_at_creation(crd: &mut CustomResourceDefinition, condition: &str, message: &str) {
    for root in roots(crd) {
        let rule = with_optional_old_self(format!("oldSelf.hasValue() || {condition}"), message);
        root.x_kubernetes_validations
            .get_or_insert_default()
            .push(rule);
    }
}

/// Refuses a new object whose name is longer than `limit`. `why` completes the message.
pub fn limit_name(crd: &mut CustomResourceDefinition, limit: usize, why: &str) {
    let message = format!("metadata.name must have at most {limit} characters, {why}");
    require_at_creation(
        crd,
        &format!("size(self.metadata.name) <= {limit}"),
        &message,
    );
}

/// The schema of each version of `crd`.
pub fn roots(crd: &mut CustomResourceDefinition) -> impl Iterator<Item = &mut JSONSchemaProps> {
    crd.spec
        .versions
        .iter_mut()
        .filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
}

fn with_optional_old_self(rule: String, message: &str) -> ValidationRule {
    ValidationRule {
        rule,
        message: Some(message.into()),
        optional_old_self: Some(true),
        ..ValidationRule::default()
    }
}
