//! The source of the time, which tests replace.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

/// The real clock, or that of a test.
#[derive(Clone)]
pub(crate) enum Clock {
    System,
    /// A clock that moves only when something sleeps on it.
    Manual(Arc<Mutex<(Timestamp, Instant)>>),
}

impl Clock {
    pub(crate) fn manual(start: Timestamp) -> Self {
        Self::Manual(Arc::new(Mutex::new((start, Instant::now()))))
    }

    /// The wall-clock time, for decisions.
    pub(crate) fn now(&self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Manual(time) => time.lock().0,
        }
    }

    /// The monotonic time, for delays.
    pub(crate) fn instant(&self) -> Instant {
        match self {
            Self::System => Instant::now(),
            Self::Manual(time) => time.lock().1,
        }
    }

    /// The CPU time of the current thread. It stands still in tests.
    pub(crate) fn cpu_time(&self) -> Duration {
        match self {
            Self::System => clock_gettime(ClockId::ThreadCPUTime)
                .try_into()
                .unwrap_or_default(),
            Self::Manual(_) => Duration::ZERO,
        }
    }

    pub(crate) async fn sleep(&self, duration: Duration) {
        match self {
            Self::System => tokio::time::sleep(duration).await,
            Self::Manual(time) => {
                let (now, instant) = &mut *time.lock();
                *now += duration;
                *instant += duration;
            }
        }
    }
}
