//! Tests of the BatchSandbox reconciler, on the in-memory API server.
//!
//! The other two reconcilers do not run. A test acts for them, for the kubelet and for the executors.

mod executors;
mod fixtures;
mod lost_files;
mod own_pods;
mod pause_tasks;
mod pausing;
mod pooled;
mod pure;
mod resuming;
mod sources;
mod statuses;
mod task_stops;
mod tasks;
mod world;

use std::time::Duration;

use drover_api::sandbox::{
    ALLOC_STATUS_ANNOTATION, BatchSandboxStatus, ENDPOINTS_ANNOTATION, POOL_FINALIZER,
    SandboxPhase::*,
};
use drover_runtime::{Verb, testing::START};
use serde_json::{Value, json};

use self::{executors::FakeExecutors, fixtures::*, world::*};
use super::{
    executors::{client::Access, report::TaskState},
    spec::ParsedSandbox,
};
use crate::testing::{annotated, decode, held_pod, listing, merged, pool, pool_pod, pooled};

const NONE: [&str; 0] = [];
const MINUTE: Duration = Duration::from_secs(60);
