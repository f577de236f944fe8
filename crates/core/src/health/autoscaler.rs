//! The health of a HorizontalPodAutoscaler.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Code, Health};
use crate::conditions::{self, Condition};

/// The annotation in which `autoscaling/v1` stores the conditions, as JSON.
const CONDITIONS_ANNOTATION: &str = "autoscaling.alpha.kubernetes.io/conditions";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Autoscaler {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

pub(super) fn health(autoscaler: Autoscaler) -> Health {
    let mut conditions = autoscaler.status.conditions;
    if conditions.is_empty()
        && let Some(json) = autoscaler.metadata.annotations.get(CONDITIONS_ANNOTATION)
    {
        conditions = match serde_json::from_str(json) {
            Ok(conditions) => conditions,
            Err(error) => {
                return Health::new(
                    Code::Unknown,
                    format!("cannot read {CONDITIONS_ANNOTATION}: {error}"),
                );
            }
        };
    }
    // Look for a failure in the whole list first, because `AbleToScale` is true even while the
    // metrics fail.
    if let Some(failure) = conditions.iter().find(|condition| is_failure(condition)) {
        return Health::with_fallback(Code::Degraded, &failure.message, &failure.reason);
    }
    if conditions::is_true(&conditions, "AbleToScale")
        || conditions::is_true(&conditions, "ScalingLimited")
    {
        return Health::healthy();
    }
    Health::progressing("the autoscaler is not able to scale yet")
}

fn is_failure(condition: &Condition) -> bool {
    let reasons: &[&str] = match condition.type_.as_str() {
        "AbleToScale" => &["FailedGetScale", "FailedUpdateScale"],
        "ScalingActive" => &[
            "FailedGetResourceMetric",
            "FailedGetContainerResourceMetric",
            "FailedGetObjectMetric",
            "FailedGetPodsMetric",
            "FailedGetExternalMetric",
            "FailedComputeMetricsReplicas",
            "InvalidSelector",
        ],
        _ => &[],
    };
    reasons.contains(&condition.reason.as_str())
}
