//! Describes a user's steps and the states that must result from them.
//!
//! A state is settled when the controller has done all that the steps so far ask of it. A sweep
//! runs a scenario once for each fault at each write, and a random run has random steps and faults.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Invariant, NamespaceState};
use crate::{Binary, kinds::Kind};

/// The name of the custom resource that a scenario creates and edits.
pub const PARENT: &str = "x";

/// Describes one controller, or one part of a controller's work, as the system under test.
#[derive(Clone)]
pub struct Subject {
    /// The first part of the scenarios' names.
    pub name: &'static str,
    /// The controller.
    pub binary: Binary,
    /// The controller's flags.
    pub flags: &'static [&'static str],
    /// The kinds that the controller watches. The first is the kind of [`PARENT`].
    pub watched: &'static [Kind],
    /// Further kinds to record.
    pub recorded: &'static [Kind],
    /// The longest time that a healthy run may go without a change. A lasting fault ends after this
    /// time without a change.
    pub quiet_period: Duration,
    /// What must hold on every stored version.
    pub invariants: &'static [Invariant],
    /// Whether the children match the spec and the status describes them correctly.
    pub is_settled: fn(&NamespaceState) -> bool,
    /// What users can see of a settled state, without names, addresses and times that vary.
    pub state: fn(&NamespaceState) -> Value,
    /// What users can see of how the state was reached, such as restart counts. The value varies if
    /// steps are [immediate](Step::immediate).
    pub side_effects: fn(&NamespaceState) -> Value,
    /// The scenarios to sweep. A random run begins with the first step of the first scenario.
    pub scenarios: fn() -> Vec<Scenario>,
    /// A step for a random run.
    pub random_step: fn(&mut fastrand::Rng) -> Step,
}

/// A user's steps. The controller settles before each step that is not
/// [immediate](Step::immediate), and after the last step.
pub struct Scenario {
    /// The scenario's name in reports.
    pub name: String,
    /// The steps.
    pub steps: Vec<Step>,
}

type Edits = Box<dyn Fn(&NamespaceState) -> Vec<Edit> + Send + Sync>;

/// One action of a user, or one failure in the cluster.
pub struct Step {
    /// A description of the step for reports.
    pub description: String,
    /// Whether the step changes only the spec, so that its effect does not depend on its timing.
    pub spec_only: bool,
    /// Whether the step is taken without waiting for the previous step to settle.
    pub immediate: bool,
    /// Whether the step deletes [`PARENT`], so that the harness must first check that the
    /// controller has stopped writing.
    pub deletes_parent: bool,
    /// Whether the controller is killed before the step, and started again after the step.
    pub while_down: bool,
    /// Whether the step only sets up the scenario, so that a sweep begins after the step.
    pub is_setup: bool,
    /// Computes the step's writes.
    pub edits: Edits,
}

impl Step {
    /// Returns a step that chooses its writes from the settled state.
    pub fn new(
        description: impl Into<String>,
        edits: impl Fn(&NamespaceState) -> Vec<Edit> + Send + Sync + 'static,
    ) -> Self {
        Self {
            description: description.into(),
            spec_only: false,
            immediate: false,
            deletes_parent: false,
            while_down: false,
            is_setup: false,
            edits: Box::new(edits),
        }
    }

    /// Creates [`PARENT`].
    pub fn create(kind: Kind, object: Value) -> Self {
        Self::new("create it", move |_| {
            vec![Edit::Create(kind, PARENT.into(), object.clone())]
        })
    }

    /// Merges `spec` into the spec of [`PARENT`].
    pub fn patch(kind: Kind, spec: Value) -> Self {
        Self::new(format!("patch {spec}"), move |_| {
            vec![Edit::spec(kind, spec.clone())]
        })
        .changing_only_the_spec()
    }

    /// Marks the step as one that deletes [`PARENT`].
    pub fn deleting_parent(self) -> Self {
        Self {
            deletes_parent: true,
            ..self
        }
    }

    /// Marks the step as one that is taken while the controller is down.
    pub fn while_down(self) -> Self {
        Self {
            while_down: true,
            ..self
        }
    }

    /// Marks a first step as setup, into which no faults are injected because another scenario
    /// covers the same step.
    pub fn without_faults(self) -> Self {
        Self {
            is_setup: true,
            ..self
        }
    }

    /// Marks the step as one that changes only the spec, so that a random run may take it
    /// immediately.
    pub fn changing_only_the_spec(self) -> Self {
        Self {
            spec_only: true,
            ..self
        }
    }
}

/// A write to the object of this kind and name.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each is the request that it names")]
pub enum Edit {
    Create(Kind, String, Value),
    Patch(Kind, String, Value),
    PatchStatus(Kind, String, Value),
    /// This also creates the Node, which the runs on one cluster share.
    PatchNode(&'static str, Value),
    Delete(Kind, String),
}

impl Edit {
    /// Merges `spec` into the spec of [`PARENT`].
    pub fn spec(kind: Kind, spec: Value) -> Self {
        Self::Patch(kind, PARENT.into(), json!({"spec": spec}))
    }
}
