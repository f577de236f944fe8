//! A token bucket.

use std::time::Duration;

use tokio::time::Instant;

/// Allows `burst` tokens to be taken at once, and then one in each `interval`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    pub(crate) burst: u32,
    pub(crate) interval: Duration,
}

/// The state of one [`Rate`]. A new bucket is full.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct TokenBucket {
    full_at: Option<Instant>,
}

impl TokenBucket {
    /// How long after `now` the next token is available.
    pub(crate) fn wait(&self, rate: Rate, now: Instant) -> Duration {
        let until_full = self
            .full_at
            .map_or(Duration::ZERO, |at| at.saturating_duration_since(now));
        (until_full + rate.interval).saturating_sub(rate.interval.saturating_mul(rate.burst))
    }

    /// Takes a token, and returns `false` if none is available.
    pub(crate) fn take(&mut self, rate: Rate, now: Instant) -> bool {
        let is_available = self.wait(rate, now).is_zero();
        if is_available {
            self.full_at = Some(self.full_at.map_or(now, |at| at.max(now)) + rate.interval);
        }
        is_available
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_a_steady_rate() {
        let rate = Rate {
            burst: 25,
            interval: Duration::from_secs(10),
        };
        let (mut bucket, start) = (TokenBucket::default(), Instant::now());
        let allowed = [0, 9, 35, 9000].map(|second| {
            let now = start + Duration::from_secs(second);
            (0..100).filter(|_| bucket.take(rate, now)).count()
        });
        assert_eq!(allowed, [25, 0, 3, 25]);
        assert_eq!(
            bucket.wait(rate, start + Duration::from_secs(9001)),
            Duration::from_secs(9)
        );
    }
}
