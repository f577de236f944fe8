//! In-place updates: whether one is possible, the patch that makes it, and when it is complete.

mod admission;
mod change;
mod patch;
mod progress;
mod resize;
mod startup;
#[cfg(test)]
mod tests;

pub(crate) use admission::Admission;
pub(crate) use change::InPlaceChange;
pub(crate) use progress::{
    ANNOTATIONS, Progress, adjusted_resize_patch, cleanup_patch, refused_resize_patch,
};
