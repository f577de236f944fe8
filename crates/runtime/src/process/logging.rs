//! Sets up logging.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::flags::{Encoder, Flags};

/// Logs to standard error, panics included.
pub(crate) fn init(flags: &Flags) {
    let level = flags.zap_log_level;
    // Libraries log the errors that they also return, and do so on every retry. Their logs are
    // therefore off at every level but `trace`.
    let libraries = if level == LevelFilter::TRACE {
        LevelFilter::DEBUG
    } else {
        LevelFilter::OFF
    };
    let filter = Targets::new()
        .with_default(libraries)
        .with_target("drover", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(stderr)
        .with_target(false);
    let lines = match flags.zap_encoder {
        Encoder::Console => lines.with_ansi(stderr().is_terminal()).boxed(),
        Encoder::Json => lines
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .boxed(),
    };
    // A program that has set up its own logging keeps it.
    if tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .try_init()
        .is_ok()
    {
        std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "panicked")));
    }
}
