//! The parts of a status that clients wait for.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::conditions::{Condition, Truth};

/// The phase, the observed generation and the status of each condition. It is serialized as in a status.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    #[serde(skip_serializing_if = "Value::is_null")]
    phase: Value,
    observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    conditions: Vec<ConditionSummary>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ConditionSummary {
    r#type: String,
    status: Truth,
    observed_generation: Option<i64>,
}

impl Summary {
    /// The summary of a status that has no phase.
    pub fn new(observed_generation: Option<i64>, conditions: &[Condition]) -> Self {
        let summarize = |condition: &Condition| ConditionSummary {
            r#type: condition.type_.clone(),
            status: condition.status,
            observed_generation: condition.observed_generation,
        };
        Self {
            phase: Value::Null,
            observed_generation,
            conditions: conditions.iter().map(summarize).collect(),
        }
    }

    /// Adds the JSON of `status.phase`.
    #[must_use]
    pub fn with_phase(self, phase: Value) -> Self {
        Self { phase, ..self }
    }
}

/// A status whose [`Summary`] can be taken without serializing all of it.
pub trait Summarize {
    /// Returns the summary.
    fn summary(&self) -> Summary;
}

impl Summarize for Value {
    fn summary(&self) -> Summary {
        Summary::deserialize(self).unwrap_or_default()
    }
}
