//! Checks that the cluster's CRDs keep every field of Drover's. The API server silently drops a field
//! that is not in the schema.

use serde_json::{Value, json};

use super::{Check, Finding, Verdict, first_few};
use crate::{
    controller::Controller,
    object::{Fields, Object},
};

/// Returns the CRDs of this version of Drover.
pub(crate) fn of(controller: Controller) -> Vec<Value> {
    let crds = match controller {
        Controller::Sandbox => drover_api::sandbox::crds(),
        Controller::Batch => drover_api::batch::crds(),
        Controller::CollaSet => drover_api::collaset::crds(),
        Controller::ClaimSet => drover_api::claimset::crds(),
    };
    crds.iter().map(|crd| json!(crd)).collect()
}

/// Holds each of the CRDs in `ours` against the one of its name in `installed`.
pub(crate) fn check(ours: &[Value], installed: &[Object]) -> Vec<Finding> {
    let problem = |crd: &Value| {
        let (name, version) = (crd.text("/metadata/name"), crd.at("/spec/versions/0"));
        let theirs = installed
            .iter()
            .find(|it| it.name() == name)
            .and_then(|it| {
                it.list("/spec/versions")
                    .iter()
                    .find(|it| it["name"] == version["name"] && it["served"] == true)
            });
        let Some(theirs) = theirs else {
            return Some(Check::Crds.finds(Verdict::Failed, format!("{name} is not installed")));
        };
        let schema = "/schema/openAPIV3Schema";
        let dropped = dropped_fields(version.at(schema), theirs.at(schema), "");
        let message = format!(
            "{name} drops the fields {}; install Drover's CRD to use them",
            first_few(&dropped)
        );
        (!dropped.is_empty()).then(|| Check::Crds.finds(Verdict::Warning, message))
    };
    let mut findings = Vec::from_iter(ours.iter().filter_map(problem));
    if findings.is_empty() {
        findings.push(Check::Crds.finds(
            Verdict::Passed,
            "they are installed, and keep all of Drover's fields",
        ));
    }
    findings
}

/// Returns the paths of the fields below `path` that the schema `ours` has, and that `theirs` would drop.
fn dropped_fields(ours: &Value, theirs: &Value, path: &str) -> Vec<String> {
    if ours["items"].is_object() && theirs["items"].is_object() {
        return dropped_fields(&ours["items"], &theirs["items"], path);
    }
    let keeps_unknown = theirs["x-kubernetes-preserve-unknown-fields"] == true
        || !theirs["additionalProperties"].is_null();
    let fields = ours["properties"].as_object().into_iter().flatten();
    let dropped = fields.flat_map(|(name, field)| {
        let path = format!("{path}.{name}").trim_start_matches('.').to_owned();
        match &theirs["properties"][name] {
            // The API server always keeps the fields that every object has.
            Value::Null
                if keeps_unknown || matches!(&*path, "apiVersion" | "kind" | "metadata") =>
            {
                Vec::new()
            }
            Value::Null => vec![path],
            theirs => dropped_fields(field, theirs, &path),
        }
    });
    dropped.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kind::Kind;

    fn check_edited(edit: impl FnOnce(&mut Value)) -> (Verdict, String) {
        let ours = of(Controller::Batch);
        let mut crd = ours[0].clone();
        edit(&mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]);
        let installed = Object::fake(
            Kind::CustomResourceDefinition,
            ours[0].text("/metadata/name"),
            crd,
        );
        let finding = check(&ours, &[installed]).remove(0);
        (finding.result, finding.message)
    }

    #[test]
    fn a_field_that_the_schema_lacks_is_named_also_within_a_list() {
        let (result, message) = check_edited(|spec| {
            spec["properties"]["jobs"]["items"]["properties"]["payload"] = Value::Null;
            spec["properties"]["array"] = Value::Null;
        });
        assert_eq!(result, Verdict::Warning);
        assert!(
            message.contains("spec.array") && message.contains("spec.jobs.payload"),
            "{message}"
        );
    }

    #[test]
    fn a_schema_that_keeps_unknown_fields_passes() {
        let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        assert_eq!(check_edited(|spec| *spec = open).0, Verdict::Passed);
    }

    #[test]
    fn a_missing_crd_fails() {
        assert_eq!(
            check(&of(Controller::Batch), &[])[0].result,
            Verdict::Failed
        );
    }
}
