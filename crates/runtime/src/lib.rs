//! The process, cache and reconcile loop that Drover's controllers share.
//!
//! ```text
//! watch → indexed cache → observe → decide (pure) → act → write status once → events
//! ```
//!
//! A controller registers its watches with a [`Manager`] and implements [`Controller`]. It does no
//! I/O of its own: it returns a [`Plan`], and the runtime sends the writes, feeds their replies to
//! the caches and asks again until nothing is left to do.

mod backoff;
mod cache;
mod error;
mod failure;
pub mod json;
mod manager;
pub mod names;
mod plan;
mod process;
mod reconcile;
pub mod spec;
pub mod strategic;
pub mod template;
mod write;

pub use cache::{Cache, Index, Key, Undecodable, View, Watch};
pub use error::{Error, from_watcher};
pub use failure::{Failure, Refusal, UNKNOWN_FIELD};
pub use manager::{Manager, Program};
pub use plan::{Plan, WRITES_PER_PASS};
pub use process::{
    client::{Fence, in_time},
    flags::{Flags, parse_duration, parse_namespace},
    main,
};
pub use reconcile::{Controller, Queue};
pub use write::{FieldValidation, Verb, Write};
