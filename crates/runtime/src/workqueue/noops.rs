//! Limits the CPU time of reconciles that write nothing.
//!
//! Most reconciles look at all of an object's children. If each change of a child got a reconcile of its own, the changes
//! of many children would take quadratic time. With the limit, one reconcile handles all changes since the last. A cheap
//! reconcile is hardly delayed, so the limit does not slow down work that goes step by step.

use std::time::Duration;

use tokio::time::Instant;

/// An object owes this many times the CPU time of its reconcile, which limits such reconciles to 1/50 of a CPU.
const CPU_SHARE: u32 = 50;
/// An object waits only once it owes more than this.
const ALLOWANCE: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// An object waits at most this many times as long as its reconcile took, so a small one never waits long for large ones.
const LONGEST_WAIT_PER_CPU_TIME: u32 = 1000;

/// The waiting time that is owed for earlier reconciles.
#[derive(Default)]
pub(super) struct Debt {
    paid_at: Option<Instant>,
}

impl Debt {
    /// How long the object that has this debt must wait for its next reconcile.
    pub(super) fn wait(&self, now: Instant) -> Duration {
        self.owed(now).saturating_sub(ALLOWANCE)
    }

    /// Charges an object for a reconcile that has taken `cpu`. The objects that are past their allowance divide one share
    /// between them, and `shared` is their common debt.
    pub(super) fn charge(&mut self, shared: &mut Self, cpu: Duration, now: Instant) {
        let mut price = cpu.saturating_mul(CPU_SHARE).min(LONGEST_WAIT);
        if self.owed(now) + price > ALLOWANCE {
            let owed = (shared.owed(now) + price).min(LONGEST_WAIT);
            shared.paid_at = Some(now + owed);
            price = owed.min(cpu.saturating_mul(LONGEST_WAIT_PER_CPU_TIME));
        }
        self.paid_at = Some(now + self.owed(now) + price);
    }

    fn owed(&self, now: Instant) -> Duration {
        self.paid_at
            .map_or(Duration::ZERO, |at| at.saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how often each of some objects is reconciled in the second of two minutes, if all change each millisecond.
    fn reconciles(cpu_micros: &[u64]) -> Vec<usize> {
        let (start, mut shared) = (Instant::now(), Debt::default());
        let mut objects = Vec::from_iter(cpu_micros.iter().map(|cpu| (*cpu, Debt::default(), 0)));
        for millisecond in 0..120_000 {
            let now = start + Duration::from_millis(millisecond);
            for (cpu, debt, count) in &mut objects {
                if debt.wait(now).is_zero() {
                    debt.charge(&mut shared, Duration::from_micros(*cpu), now);
                    *count += usize::from(millisecond >= 60_000);
                }
            }
        }
        objects.into_iter().map(|(.., count)| count).collect()
    }

    #[test]
    fn ten_large_objects_take_no_more_cpu_than_one() {
        assert_eq!(reconciles(&[2000]), [600]);
        let all: usize = reconciles(&[2000; 10]).iter().sum();
        assert!((590..=610).contains(&all), "{all}");
    }

    #[test]
    fn a_cheap_object_is_not_delayed_and_a_small_one_waits_little_for_large_ones() {
        assert_eq!(reconciles(&[10, 50, 100_000]), [60_000, 1200, 30]);
    }
}
