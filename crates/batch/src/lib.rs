//! The controller for RadixBatch: a list of jobs, each with its own input and status.
//!
//! ```text
//! RadixBatch ──controls──▶ Job and Service <batch>-<job>
//!     └──may refer to──▶ RadixDeployment
//! ```
//!
//! The RadixBatch API comes from Radix, Equinor's application platform. A batch has its own pod template, or
//! takes one from a RadixDeployment, which describes an application on that platform.
//!
//! In this crate, a lower-case *job* is an item of `spec.jobs`, and a *Job* is the Kubernetes object that
//! runs it. A job's *entry* is its item in `status.jobStatuses`. A job has one *run* for each value of its
//! `restart` field, and each pod of a run is an *attempt*.

mod abandoned_pod;
mod batch;
mod inputs;
mod model;
mod options;
mod radix;
mod reasons;

use drover_api::batch::{BATCH_LABEL, RadixBatch};
use drover_core::{meta::MetaExt, pod::PodView};
use drover_runtime::{Manager, Program, Watch};
pub use options::Options;

/// The name of the binary, the name of its leader election Lease, and the directory of its CRDs.
pub const PROGRAM: Program = Program {
    name: "drover-batch",
    lease: "drover-batch",
    crds: "crds/batch/",
};

/// Adds the controllers and their watches to `manager`.
pub fn register(manager: &mut Manager, options: Options) {
    let batches = manager.watch::<RadixBatch>(Watch::all());
    let pods = manager.watch::<PodView>(Watch::labelled(BATCH_LABEL));
    let pods_by_batch = pods.index(|pod| pod.label(BATCH_LABEL));
    abandoned_pod::register(manager, &batches, &pods, pods_by_batch.clone());
    batch::register(manager, &batches, &pods, pods_by_batch, options);
}
