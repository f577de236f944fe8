mod binding;
mod deployments;
mod line;
mod moving;

use std::time::Duration;

use drover_core::meta::MetaExt;
use serde_json::{Value, json};

use super::{
    decide,
    line::Line,
    observe::{Observed, spare, waiter},
    status,
};
use crate::testing::{World, view};

const MIGRATION_DELAY: Duration = Duration::from_secs(15);

impl World {
    fn observe(&self, name: &str) -> Observed {
        let mut line = Line::default();
        self.claims()
            .iter()
            .for_each(|claim| line.set_claim(claim.name(), waiter(claim, self)));
        self.pods()
            .iter()
            .for_each(|pod| line.set_pod(pod.name(), spare(pod, self)));
        line.pair();
        Observed::new(view(self.json(name)), self, MIGRATION_DELAY, |_| {
            line.offer(name)
        })
    }

    /// Runs the binder on a claim until it rests, and returns what it wrote to, such as `a p status`.
    pub(crate) fn reconcile(&mut self, name: &str) -> String {
        let mut written = Vec::new();
        loop {
            assert!(written.len() < 12, "{written:?}");
            let observed = self.observe(name);
            let plan = decide::plan(&observed, self.now());
            if plan.writes().next().is_some() {
                written.extend(plan.writes().map(|write| self.apply(write)));
                continue;
            }
            let changed = status::status(&observed, &[], self.now())
                .filter(|new| Some(new) != observed.claim.status.as_ref());
            let Some(status) = changed else {
                return written.join(" ");
            };
            self.replace_status(name, json!(status));
            written.push("status".into());
        }
    }

    /// Claim `a`, bound to pod `p`.
    pub(crate) fn bound(spec: Value, pod: Value) -> Self {
        let mut world = Self::default();
        world
            .add_template("v1", 1)
            .add_pod("p", pod)
            .add_claim("a", spec);
        assert_eq!(world.reconcile("a"), "a p a status");
        world
    }

    /// A claim's phase, its pod and the reason of its `Ready`.
    fn says(&self, name: &str) -> String {
        let claim = self.observe(name).claim;
        let reason = &claim.ready_condition().unwrap().reason;
        format!(
            "{:?} {} {reason}",
            claim.phase(),
            claim.bound_pod().unwrap_or("-")
        )
    }

    fn wait_for_deadline(&mut self, name: &str) -> i64 {
        self.second = decide::plan(&self.observe(name), self.now())
            .deadline()
            .unwrap()
            .as_second();
        self.second
    }
}
