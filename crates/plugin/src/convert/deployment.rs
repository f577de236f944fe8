//! A Deployment's pods have no state, so the CollaSet starts new ones before the Deployment is deleted.

use serde_json::json;

use super::{Conversion, ConvertError, Step, rounded_down};
use crate::object::{Fields, Object};

pub(crate) fn from_deployment(deployment: &Object) -> Result<Conversion, ConvertError> {
    let (mut conversion, spec) = (Conversion::of(deployment)?, deployment.at("/spec"));
    if spec["paused"] == true {
        return Err(ConvertError::Paused);
    }
    let (limits, replicas) = (spec.at("/strategy/rollingUpdate"), spec.count("/replicas"));
    let has_surge = rounded_down(&limits["maxSurge"], 100) > 0;
    let is_recreated = spec.text("/strategy/type") == "Recreate";
    conversion.merge(json!({"spec": {"updateStrategy": {"progressDeadlineSeconds": spec["progressDeadlineSeconds"]}}}));
    if is_recreated {
        // A pod with a fixed name cannot start before its predecessor is gone.
        conversion.merge(json!({"spec": {
            "namingStrategy": {"podNamingSuffixPolicy": "PersistentSequence"},
            "updateStrategy": {"podUpgradePolicy": "Recreate", "rollingUpdate": {"maxUnavailable": "100%"}},
        }}));
        conversion.notes.push(
            "In an update, each new pod waits for its own predecessor, and not for all old pods."
                .into(),
        );
    } else {
        let max_unavailable =
            rounded_down(&limits["maxUnavailable"], replicas).max((!has_surge).into());
        // 25% rounded down is the default of both kinds.
        let max_unavailable = (limits["maxUnavailable"] != "25%").then_some(max_unavailable);
        let rolling_update =
            json!({"maxSurge": limits["maxSurge"], "maxUnavailable": max_unavailable});
        conversion.merge(json!({"spec": {"updateStrategy": {"rollingUpdate": rolling_update}}}));
    }

    let delete = [format!(
        "kubectl delete deployment {} --cascade=foreground --ignore-not-found",
        deployment.name()
    )];
    conversion.steps.extend(if is_recreated || (!has_surge && replicas == 1) {
        let purpose = "Delete the Deployment first, because its strategy allows no second pod. The service is down meanwhile.";
        [Step::new(purpose, delete), Step::create(deployment)]
    } else {
        let purpose = "Delete the Deployment. Until now, twice as many pods have been running.";
        [Step::create(deployment), Step::new(purpose, delete)]
    });
    Ok(conversion)
}
