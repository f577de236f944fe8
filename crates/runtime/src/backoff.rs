//! Exponential back-off.

use std::time::Duration;

/// Delays that double with each failure in a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

impl Backoff {
    /// The delay after this many earlier failures. Random jitter shortens the delay by up to a
    /// fifth, so that retries spread out.
    pub(crate) fn delay(self, failures: u32) -> Duration {
        let doubled = self.first.saturating_mul(2u32.saturating_pow(failures));
        doubled
            .min(self.longest)
            .mul_f64(1.0 - fastrand::f64() / 5.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_longest() {
        let backoff = Backoff {
            first: Duration::from_secs(10),
            longest: Duration::from_secs(100),
        };
        for (failures, seconds) in [
            (0, 8..=10),
            (2, 32..=40),
            (4, 80..=100),
            (u32::MAX, 80..=100),
        ] {
            assert!(seconds.contains(&backoff.delay(failures).as_secs()));
        }
    }
}
