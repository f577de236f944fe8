//! What a user does, and what is to come of it.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Invariant, World};
use crate::{Binary, kinds::Kind};

/// The name of the object that a scenario is about.
pub const MAIN: &str = "x";

/// All that the harness knows of one controller, or of one part of its work.
#[derive(Clone)]
pub struct Subject {
    /// The first part of its scenarios' names.
    pub name: &'static str,
    /// The controller.
    pub binary: Binary,
    /// Its flags.
    pub flags: &'static [&'static str],
    /// The kinds that it watches. The first is that of [`MAIN`].
    pub watched: &'static [Kind],
    /// Further kinds to record.
    pub recorded: &'static [Kind],
    /// How long the cluster may stand still by itself. A held watch or an outage outlasts that.
    pub lull: Duration,
    /// What must hold on every stored version.
    pub invariants: &'static [Invariant],
    /// Whether the children are as the spec asks and the status tells the truth about them.
    pub is_settled: fn(&World) -> bool,
    /// What users can see of a settled state, without names, addresses and times that vary.
    pub state: fn(&World) -> Value,
    /// What they can see of the way there, such as restarts. It varies if steps are immediate.
    pub traces: fn(&World) -> Value,
    /// The scenarios to sweep. Random runs begin with the first step of the first.
    pub scenarios: fn() -> Vec<Scenario>,
    /// A step for a random run.
    pub random_step: fn(&mut fastrand::Rng) -> Step,
}

/// A user's steps. The controller settles before each that is not immediate, and after the last.
pub struct Scenario {
    /// Its name in reports.
    pub name: String,
    /// The steps.
    pub steps: Vec<Step>,
}

type Edits = Box<dyn Fn(&World) -> Vec<Edit> + Send + Sync>;

/// One thing that a user, or fate, does.
pub struct Step {
    /// What it is, in words.
    pub description: String,
    /// Whether it touches nothing but the spec, so that its effect does not depend on when it comes.
    pub spec_only: bool,
    /// Whether it comes without waiting for the step before it.
    pub immediate: bool,
    /// Whether it ends [`MAIN`], so that the controller has to be seen to fall quiet before it.
    pub ends_main: bool,
    /// Whether the controller is killed before it, and started again after it.
    pub unattended: bool,
    /// Whether it only sets the scene, so that a sweep begins after it.
    pub prelude: bool,
    /// Its writes.
    pub edits: Edits,
}

impl Step {
    /// A step that looks at a settled cluster to choose its writes.
    pub fn new(
        description: impl Into<String>,
        edits: impl Fn(&World) -> Vec<Edit> + Send + Sync + 'static,
    ) -> Self {
        Self {
            description: description.into(),
            spec_only: false,
            immediate: false,
            ends_main: false,
            unattended: false,
            prelude: false,
            edits: Box::new(edits),
        }
    }

    /// Creates [`MAIN`].
    pub fn create(kind: Kind, object: Value) -> Self {
        Self::new("create it", move |_| {
            vec![Edit::Create(kind, MAIN.into(), object.clone())]
        })
    }

    /// Merges `spec` into that of [`MAIN`].
    pub fn patch(kind: Kind, spec: Value) -> Self {
        Self::new(format!("patch {spec}"), move |_| {
            vec![Edit::spec(kind, spec.clone())]
        })
        .of_spec_only()
    }

    /// Marks the step as the end of [`MAIN`].
    pub fn ending_main(self) -> Self {
        Self {
            ends_main: true,
            ..self
        }
    }

    /// Marks the step as one that is taken while the controller is down.
    pub fn unattended(self) -> Self {
        Self {
            unattended: true,
            ..self
        }
    }

    /// Marks a first step as one that another scenario sweeps.
    pub fn swept_elsewhere(self) -> Self {
        Self {
            prelude: true,
            ..self
        }
    }

    /// Marks the step as one that can be immediate.
    pub fn of_spec_only(self) -> Self {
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
    Delete(Kind, String),
}

impl Edit {
    /// Merges `spec` into that of [`MAIN`].
    pub fn spec(kind: Kind, spec: Value) -> Self {
        Self::Patch(kind, MAIN.into(), json!({"spec": spec}))
    }
}
