//! In-place updates, which change a running pod instead of recreating it. This module tells whether
//! such an update is possible, builds its patch, and tells when it is complete.

mod admission;
mod change;
mod diff;
mod patch;
mod progress;
mod resize;
mod restart;
mod startup;
#[cfg(test)]
mod tests;

pub(crate) use admission::Admission;
pub(crate) use change::InPlaceChange;
pub(crate) use progress::{
    ANNOTATIONS, Progress, adjusted_resize_patch, cleanup_patch, refused_resize_patch,
};
