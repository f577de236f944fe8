//! The pod labels `<step>.podopslifecycle.kusionstack.io/<id>`, which record how far each operation
//! on the pod has come. The [parent module](super) gives the order of the steps.

use std::collections::{BTreeMap, BTreeSet};

const DOMAIN: &str = "podopslifecycle.kusionstack.io";

/// The part of a label's key before the domain.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Step {
    Operating,
    Type,
    PreCheck,
    PreChecked,
    Preparing,
    Operate,
    Operated,
    DoneType,
    PostCheck,
    PostChecked,
    Completing,
    Undo,
    /// The id of this label is the type of an operation.
    Permission,
    /// This label has no prefix, and its id names a fact about the whole pod.
    PodLevel,
}

const PREFIXES: [(Step, &str); 14] = [
    (Step::PodLevel, ""),
    (Step::Operating, "operating."),
    (Step::Type, "operation-type."),
    (Step::PreCheck, "pre-check."),
    (Step::PreChecked, "pre-checked."),
    (Step::Preparing, "preparing."),
    (Step::Operate, "operate."),
    (Step::Operated, "operated."),
    (Step::DoneType, "done-operation-type."),
    (Step::PostCheck, "post-check."),
    (Step::PostChecked, "post-checked."),
    (Step::Completing, "completing."),
    (Step::Undo, "undo-operation-type."),
    (Step::Permission, "operation-permission."),
];

impl Step {
    pub(super) fn key(self, id: &str) -> String {
        let known = PREFIXES.iter().find(|(step, _)| *step == self);
        let prefix = known.map_or("", |(_, prefix)| prefix);
        format!("{prefix}{DOMAIN}/{id}")
    }

    pub(super) fn is_per_operation(self) -> bool {
        !matches!(self, Self::Permission | Self::PodLevel)
    }
}

/// The step, the id and the value of each label. They are kept in a list, because most pods have
/// one such label and no pod has many.
#[derive(Clone, Debug, Default)]
pub(super) struct Labels(Vec<(Step, Box<str>, Box<str>)>);

impl Labels {
    pub(super) fn of<'a>(labels: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        let parse = |(key, value): (&String, &String)| {
            let (prefix, id) = key.split_once('/')?;
            let prefix = prefix.strip_suffix(DOMAIN)?;
            let (step, _) = PREFIXES.iter().find(|(_, known)| *known == prefix)?;
            Some((*step, id.into(), value.as_str().into()))
        };
        let mut parsed: Vec<_> = labels.into_iter().filter_map(parse).collect();
        parsed.shrink_to_fit();
        Self(parsed)
    }

    pub(super) fn get(&self, step: Step, id: &str) -> Option<&str> {
        let (_, value) = self.at(step).find(|(other, _)| *other == id)?;
        Some(value)
    }

    pub(super) fn has(&self, step: Step, id: &str) -> bool {
        self.get(step, id).is_some()
    }

    /// The ids that have the label of `step`, with its values.
    pub(super) fn at(&self, step: Step) -> impl Iterator<Item = (&str, &str)> {
        let labels = self.0.iter().filter(move |(other, ..)| *other == step);
        labels.map(|(_, id, value)| (&**id, &**value))
    }

    pub(super) fn any(&self, step: Step) -> bool {
        self.at(step).next().is_some()
    }

    /// The ids of all operations.
    pub(super) fn ids(&self) -> BTreeSet<Box<str>> {
        let labels = self.0.iter().filter(|(step, ..)| step.is_per_operation());
        labels.map(|(_, id, _)| id.clone()).collect()
    }

    /// An existing label keeps its value, because delays are measured from these timestamps.
    pub(super) fn add(&mut self, step: Step, id: &str, value: &str) {
        if !self.has(step, id) {
            self.0.push((step, id.into(), value.into()));
        }
    }

    pub(super) fn remove(&mut self, steps: &[Step], id: &str) {
        self.retain(|step, other| other != id || !steps.contains(&step));
    }

    pub(super) fn retain(&mut self, keep: impl Fn(Step, &str) -> bool) {
        self.0.retain(|(step, id, _)| keep(*step, id));
    }

    /// The label changes that turn `old` into these labels.
    pub(super) fn changes_from(&self, old: &Self) -> BTreeMap<String, Option<String>> {
        let all = old.0.iter().chain(&self.0);
        all.filter(|(step, id, _)| old.get(*step, id) != self.get(*step, id))
            .map(|(step, id, _)| (step.key(id), self.get(*step, id).map(str::to_owned)))
            .collect()
    }
}
