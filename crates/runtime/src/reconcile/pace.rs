//! Keeps what one object costs in proportion, however large it is and however often it changes.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

use crate::Key;

/// How long a change of status that is no milestone waits for others to share its write.
const MERGE_WINDOW: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(5)];
const LARGE_STATUS_BYTES: usize = 16 * 1024;
const LONGEST_SHARED_WINDOW: Duration = Duration::from_secs(30);
const LONGEST_REST: Duration = Duration::from_millis(250);
/// A pause is this many times as long as the work that it spaces out.
const PAUSE_PER_WORK: u32 = 20;
/// As many as client-go sends about one object at once.
const EVENT_BURST: u32 = 25;
const EVENT_INTERVAL: Duration = Duration::from_secs(10);

/// The API server stores and sends out the whole object for each write, so a large one is written less often.
fn merge_window(last_write: Duration) -> Duration {
    (last_write * PAUSE_PER_WORK).clamp(MERGE_WINDOW[0], MERGE_WINDOW[1])
}

/// A controller's large statuses share one pace, or a few of them would keep the API server busy.
#[derive(Default)]
pub(crate) struct MergeWindows {
    ends_of_large: Mutex<HashMap<Key, Instant>>,
}

impl MergeWindows {
    /// Returns the end of the window that follows a write of `bytes`, which `took` until `now`.
    pub(super) fn open(&self, key: &Key, bytes: usize, took: Duration, now: Instant) -> Instant {
        let alone = merge_window(took);
        if bytes < LARGE_STATUS_BYTES {
            return now + alone;
        }
        let mut ends = self.ends_of_large.lock();
        ends.retain(|other, end| other != key && *end > now);
        let sharers = u32::try_from(ends.len() + 1).unwrap_or(u32::MAX);
        let end = now + alone.saturating_mul(sharers).min(LONGEST_SHARED_WINDOW);
        ends.insert(key.clone(), end);
        end
    }
}

/// How long changes are gathered after a pass that has found nothing to do.
pub(super) fn rest(computing: Duration) -> Duration {
    (computing * PAUSE_PER_WORK).min(LONGEST_REST)
}

/// Adds the time that `work` computes to `total`. It is the thread's own time, which a busy node does not stretch.
pub(super) fn metered<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (start, result) = (now(), work());
    *total += now().saturating_sub(start);
    result
}

/// Limits an object's Normal events, of which a rollout would give one for each pod.
#[derive(Default)]
pub(super) struct EventBudget {
    full_again: Option<Instant>,
}

impl EventBudget {
    pub(super) fn spend(&mut self, now: Instant) -> bool {
        let full_again = self.full_again.map_or(now, |time| time.max(now)) + EVENT_INTERVAL;
        let is_covered = full_again <= now + EVENT_INTERVAL * EVENT_BURST;
        if is_covered {
            self.full_again = Some(full_again);
        }
        is_covered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_with_the_work_up_to_a_limit() {
        let pauses = |pause: fn(Duration) -> Duration| {
            [0, 5, 100, 9000].map(|millis| pause(Duration::from_millis(millis)).as_millis())
        };
        assert_eq!(pauses(merge_window), [250, 250, 2000, 5000]);
        assert_eq!(pauses(rest), [0, 100, 250, 250]);
    }

    #[test]
    fn large_statuses_share_a_pace_while_their_windows_are_open() {
        let (windows, start) = (MergeWindows::default(), Instant::now());
        let window = |name: &str, bytes, second| {
            let now = start + Duration::from_secs(second);
            (windows.open(&Key::new("ns", name), bytes, Duration::from_secs(1), now) - now)
                .as_secs()
        };
        let large = ["a", "a", "b", "c", "d", "e", "f", "g"]
            .map(|name| window(name, LARGE_STATUS_BYTES, 0));
        assert_eq!(large, [5, 5, 10, 15, 20, 25, 30, 30]);
        assert_eq!(window("small", LARGE_STATUS_BYTES - 1, 0), 5);
        assert_eq!(window("a", LARGE_STATUS_BYTES, 30), 5);
    }

    #[test]
    fn events_come_in_a_burst_and_then_in_a_trickle() {
        let (mut budget, start) = (EventBudget::default(), Instant::now());
        let allowed = [0, 9, 35, 9000].map(|second| {
            (0..100)
                .filter(|_| budget.spend(start + Duration::from_secs(second)))
                .count()
        });
        assert_eq!(allowed, [25, 0, 3, 25]);
    }
}
