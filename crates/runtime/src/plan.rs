//! What a controller decides: writes as plain data, warnings, and when to look again.

use drover_core::conditions::Cause;
use jiff::Timestamp;

use crate::Write;

/// The most writes that one call adds to a plan, and about the most that one pass sends, so that a
/// large object cannot starve a small one. The next pass plans the rest. See also [`Plan::for_children`].
pub const WRITES_PER_PASS: usize = 128;

/// The writes that an object needs now.
///
/// They must not depend on each other. For a step that has to follow another, plan the first alone:
/// the runtime decides again as soon as it is done, exactly as it would after a crash at that point.
#[derive(Debug, Default)]
#[must_use]
pub struct Plan {
    pub(crate) groups: Vec<Group>,
    pub(crate) warnings: Vec<Cause>,
    pub(crate) wake_at: Option<Timestamp>,
    children: usize,
}

#[derive(Debug)]
pub(crate) struct Group {
    pub(crate) writes: Vec<Write>,
    pub(crate) alike: bool,
}

impl Plan {
    /// An empty plan that may take more writes, if there are thousands of children. Each decision looks at
    /// them all, so with a fixed share, a write to each would take time in the square of their number.
    pub fn for_children(children: usize) -> Self {
        Self {
            children,
            ..Self::default()
        }
    }

    /// The most writes that one call adds.
    pub fn share(&self) -> usize {
        WRITES_PER_PASS.max(self.children / 8)
    }

    /// Adds writes that stand or fall each on its own.
    pub fn write(self, writes: impl IntoIterator<Item = Write>) -> Self {
        self.group(writes, false)
    }

    /// Adds writes that are so alike that the refusal of one speaks for the rest, which are then not
    /// sent: a full quota or a bad template costs one request.
    pub fn write_alike(self, writes: impl IntoIterator<Item = Write>) -> Self {
        self.group(writes, true)
    }

    fn group(mut self, writes: impl IntoIterator<Item = Write>, alike: bool) -> Self {
        let writes: Vec<_> = writes.into_iter().take(self.share()).collect();
        if !writes.is_empty() {
            self.groups.push(Group { writes, alike });
        }
        self
    }

    /// Adds standing warnings. Each becomes an event when it first appears, not on every pass.
    pub fn warn(mut self, causes: impl IntoIterator<Item = Cause>) -> Self {
        self.warnings.extend(causes);
        self
    }

    /// Asks for another pass no later than `deadline`.
    pub fn wake_at(mut self, deadline: Option<Timestamp>) -> Self {
        self.wake_at = self.wake_at.into_iter().chain(deadline).min();
        self
    }

    /// The planned writes, in order.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.groups.iter().flat_map(|group| &group.writes)
    }

    /// The standing warnings.
    pub fn warnings(&self) -> &[Cause] {
        &self.warnings
    }

    /// When the next pass is due, if nothing changes before.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.wake_at
    }
}

#[cfg(test)]
mod tests {
    use drover_core::pod::PodView;

    use super::*;

    #[test]
    fn the_share_of_writes_grows_only_with_thousands_of_children() {
        let planned = |plan: Plan| {
            plan.write(std::iter::repeat(Write::delete(&PodView::default())))
                .writes()
                .count()
        };
        assert_eq!(
            [0, 1000, 5000].map(Plan::for_children).map(planned),
            [128, 128, 625]
        );
    }
}
