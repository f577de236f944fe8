//! How long a pod stays out of service before it is updated or deleted, so that proxies stop
//! sending it requests and those in flight can end.

use jiff::SignedDuration;

use crate::{Options, api::CollaSet};

/// The delays of one CollaSet. The default value is for pods without a set, which do not wait.
#[derive(Clone, Copy, Default)]
pub(crate) struct DrainDelays {
    update: Option<SignedDuration>,
    scale_in: Option<SignedDuration>,
    /// The delay for a pod that a Service selects, if the set specifies none.
    default: SignedDuration,
}

/// Why a pod is out of service.
#[derive(Clone, Copy)]
pub(crate) enum DrainPurpose {
    Update,
    ScaleIn,
    /// The pod has the label `to-delete`, because a user has asked for its deletion, because it has
    /// been replaced, or because its set is being deleted.
    Deletion,
}

impl DrainDelays {
    pub(crate) fn of(set: &CollaSet, options: &Options) -> Self {
        let delay = |seconds: Option<i32>| {
            let delay = SignedDuration::from_secs(seconds?.into());
            (!delay.is_negative()).then_some(delay)
        };
        Self {
            update: delay(set.spec.update_strategy.operation_delay_seconds),
            scale_in: delay(set.spec.scale_strategy.operation_delay_seconds),
            default: options.operation_delay.try_into().unwrap_or_default(),
        }
    }

    /// `has_service` says whether a Service selects the pod.
    pub(crate) fn get(self, purpose: DrainPurpose, has_service: bool) -> SignedDuration {
        let default = if has_service {
            self.default
        } else {
            SignedDuration::ZERO
        };
        match purpose {
            DrainPurpose::Update => self.update.unwrap_or(default),
            DrainPurpose::ScaleIn => self.scale_in.unwrap_or(default),
            DrainPurpose::Deletion => self.scale_in.map_or(default, |delay| delay.min(default)),
        }
    }
}
