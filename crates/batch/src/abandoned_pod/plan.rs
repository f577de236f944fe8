//! Turns the decision about a pod into the patch that removes its finalizer, if one is needed.

use drover_api::batch::{POD_FINALIZER, RadixBatch};
use drover_runtime::{Plan, Write};

use super::{decide::Decision, observe::Observed};

pub(super) fn plan(observed: &Observed, decision: &Decision<'_>) -> Plan {
    let removal = || Write::remove_finalizer(&*observed.pod, POD_FINALIZER);
    Plan::default().write(match decision {
        Decision::KeepFinalizer => None,
        Decision::RemoveFinalizer => removal(),
        Decision::RemoveFinalizerIfGone { name, uid } => {
            removal().map(|write| write.if_gone::<RadixBatch>(name, uid))
        }
    })
}
