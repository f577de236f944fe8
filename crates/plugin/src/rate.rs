//! Estimates how fast a batch's jobs finish, and how long the rest will take.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{render::age, report::Progress};

/// The rate is that of this much of the recent past, or of the last two changes if they are further apart.
const WINDOW: Duration = Duration::from_secs(120);

/// The times at which the number of finished jobs was seen to change.
#[derive(Default)]
pub(crate) struct Rate(VecDeque<(Instant, u64)>);

impl Rate {
    /// Records `progress`, and describes the rate once there is one.
    pub(crate) fn update(&mut self, progress: Progress, now: Instant) -> Option<String> {
        match self.0.back() {
            Some((_, done)) if *done == progress.done => {}
            // Jobs have been restarted.
            Some((_, done)) if *done > progress.done => self.0 = [(now, progress.done)].into(),
            _ => self.0.push_back((now, progress.done)),
        }
        while self.0.len() > 2 && now - self.0[1].0 >= WINDOW {
            self.0.pop_front();
        }
        let (since, done_before) = *self.0.front()?;
        let seconds = (now - since).as_secs_f64();
        if seconds < 1.0 || progress.done == done_before {
            return None;
        }
        let per_second = (progress.done - done_before) as f64 / seconds;
        let unit = progress.unit;
        let left =
            age((progress.total.saturating_sub(progress.done) as f64 / per_second).ceil() as i64);
        Some(if per_second < 1.0 {
            format!(
                "{:.1} {unit} a minute, about {left} left",
                per_second * 60.0
            )
        } else {
            format!("{per_second:.1} {unit} a second, about {left} left")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_that_of_the_recent_past_and_starts_anew_after_a_restart() {
        let (start, mut rate) = (Instant::now(), Rate::default());
        let mut at = |second, done| {
            rate.update(
                Progress {
                    done,
                    total: 1000,
                    unit: "items",
                },
                start + Duration::from_secs(second),
            )
        };
        assert_eq!(at(0, 400), None);
        assert_eq!(at(10, 500).unwrap(), "10.0 items a second, about 50s left");
        at(100, 510);
        assert_eq!(at(220, 570).unwrap(), "30.0 items a minute, about 14m left");
        assert_eq!(at(230, 0), None);
    }
}
