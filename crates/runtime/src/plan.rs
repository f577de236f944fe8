//! What a controller asks of the runtime, as plain data.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
};

use drover_core::conditions::Cause;
use jiff::Timestamp;

use crate::{Task, WRITES_PER_RECONCILE, Write, tasks::Inputs, write::WriteGroup};

/// The writes and background tasks that an object needs now.
///
/// The writes must not depend on each other, because the failure of one does not stop the others. If one
/// step has to follow another, plan the first step alone. The runtime decides again as soon as that step is
/// done, exactly as it would after a crash at that point.
#[derive(Debug, Default)]
#[must_use]
pub struct Plan {
    pub(crate) groups: Vec<WriteGroup>,
    pub(crate) warnings: Vec<Cause>,
    pub(crate) requeue_at: Option<Timestamp>,
    /// The [`Inputs`] of each type of task.
    pub(crate) tasks: HashMap<TypeId, Box<dyn Any + Send + Sync>>,
    children: usize,
}

impl Plan {
    /// An empty plan whose write budget grows with the number of children. Each decision looks at all
    /// children, so with a fixed budget, one write to each child would take quadratic time.
    pub fn for_children(children: usize) -> Self {
        Self {
            children,
            ..Self::default()
        }
    }

    /// The most writes that one call to [`write`](Self::write) or [`slow_start`](Self::slow_start) adds.
    /// A later round plans the rest.
    pub fn write_budget(&self) -> usize {
        WRITES_PER_RECONCILE.max(self.children / 8)
    }

    /// Adds writes that the API server is likely to accept or refuse independently, so the refusal
    /// of one write does not delay the others.
    pub fn write(self, writes: impl IntoIterator<Item = Write>) -> Self {
        self.group(writes, false)
    }

    /// Adds writes that are likely to be refused together, such as pods from one template. After a refusal,
    /// no such write with the same verb, kind and [tag](Write::tagged) is sent until the retry is due. A
    /// full quota or a bad template therefore costs one request.
    pub fn slow_start(self, writes: impl IntoIterator<Item = Write>) -> Self {
        self.group(writes, true)
    }

    fn group(mut self, writes: impl IntoIterator<Item = Write>, is_slow_start: bool) -> Self {
        let writes: Vec<_> = writes.into_iter().take(self.write_budget()).collect();
        if !writes.is_empty() {
            self.groups.push(WriteGroup {
                writes,
                is_slow_start,
            });
        }
        self
    }

    /// Declares background tasks of type `T`. Every plan must declare all tasks that the object still
    /// needs: the runtime cancels a task that a plan leaves out, and discards its output.
    pub fn run_tasks<T: Task>(
        mut self,
        tasks: impl IntoIterator<Item = (T::Id, T::Input)>,
    ) -> Self {
        let inputs = self
            .tasks
            .entry(TypeId::of::<T>())
            .or_insert_with(|| Box::new(Inputs::<T>::new()));
        if let Some(inputs) = inputs.downcast_mut::<Inputs<T>>() {
            inputs.extend(tasks);
        }
        self
    }

    /// Adds warnings that currently hold. Each one becomes a Warning event when it first appears.
    pub fn warn(mut self, causes: impl IntoIterator<Item = Cause>) -> Self {
        self.warnings.extend(causes);
        self
    }

    /// Asks for another reconcile no later than `deadline`.
    pub fn requeue_at(mut self, deadline: Option<Timestamp>) -> Self {
        self.requeue_at = self.requeue_at.into_iter().chain(deadline).min();
        self
    }

    /// The planned writes, in order.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.groups.iter().flat_map(|group| &group.writes)
    }

    /// The declared tasks of type `T`.
    pub fn tasks<T: Task>(&self) -> &[(T::Id, T::Input)] {
        let inputs = self.tasks.get(&TypeId::of::<T>());
        inputs
            .and_then(|inputs| inputs.downcast_ref::<Inputs<T>>())
            .map_or(&[], Vec::as_slice)
    }

    /// The warnings.
    pub fn warnings(&self) -> &[Cause] {
        &self.warnings
    }

    /// When the next reconcile is due, if nothing changes before.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.requeue_at
    }
}

#[cfg(test)]
mod tests {
    use drover_core::pod::PodView;

    use super::*;

    #[test]
    fn the_write_budget_grows_only_with_thousands_of_children() {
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
