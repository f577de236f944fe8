//! Records the objects that an upgrade must not change.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Json, TestEnv, kinds::*};

const PROTECTED: [Kind; 6] = [POD, JOB, PVC, SANDBOX, SNAPSHOT, CLAIM];

/// The objects of a namespace that an upgrade must not change, as they were at one moment.
pub(super) struct Baseline(Vec<(Kind, Value)>);

impl Baseline {
    pub(super) async fn read(env: &TestEnv) -> Result<Self> {
        let mut objects = Vec::new();
        for kind in PROTECTED {
            objects.extend(
                env.api(kind)
                    .all()
                    .await?
                    .into_iter()
                    .map(|object| (kind, object)),
            );
        }
        Ok(Self(objects))
    }

    /// The objects of `kind`, in order of name.
    pub(super) fn all(&self, kind: Kind) -> Vec<Value> {
        self.0
            .iter()
            .filter(|(stored_kind, _)| *stored_kind == kind)
            .map(|(_, object)| object.clone())
            .collect()
    }

    pub(super) fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        let found = self
            .all(kind)
            .into_iter()
            .find(|object| object.name() == name);
        found.with_context(|| format!("there is no {} {name}", kind.name))
    }

    pub(super) fn exempt(&mut self, kind: Kind, prefix: &str) {
        self.0.retain(|(stored_kind, object)| {
            *stored_kind != kind || !object.name().starts_with(prefix)
        });
    }

    /// Checks that each object is still there, with the same UID and containers, and that each
    /// ready pod outside a Job has stayed ready.
    pub(super) async fn check(&self, env: &TestEnv) -> Result<()> {
        let present = Self::read(env).await?;
        for (kind, old) in &self.0 {
            let what = format!("{} {}", kind.name, old.name());
            let new = present
                .get(*kind, old.name())
                .ok()
                .filter(|new| !new.is_terminating());
            let new = new.with_context(|| format!("{what} was deleted"))?;
            ensure!(new.uid() == old.uid(), "{what} was deleted and recreated");
            let (before, after) = (containers(old), containers(&new));
            ensure!(
                before == after,
                "{what} was restarted: its containers were {before} and are {after}"
            );
            // The pod of a Job turns unready when its work is done.
            if *kind == POD
                && old.is("Ready")
                && old.text("/metadata/ownerReferences/0/kind") != JOB.name
            {
                let ready_since =
                    |pod: &Value| pod.condition("Ready")["lastTransitionTime"].clone();
                let has_stayed_ready = new.is("Ready") && ready_since(old) == ready_since(&new);
                ensure!(has_stayed_ready, "{what} was taken out of service");
            }
        }
        Ok(())
    }
}

fn containers(pod: &Value) -> Value {
    let statuses = pod.list("/status/containerStatuses").iter();
    statuses
        .map(|status| {
            json!([
                status["name"],
                status["containerID"],
                status["restartCount"]
            ])
        })
        .collect()
}
