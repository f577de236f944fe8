//! Checks that the original controller, whose API one of Drover's serves, no longer acts on the same objects.

use super::{Check, Finding, Verdict};
use crate::{
    controller::Controller,
    object::{Fields, Object},
};

/// How to recognise an original that was installed from its own chart or manifests.
pub(crate) struct Original {
    name: &'static str,
    /// The label selector of its pods.
    pub(crate) pods: &'static str,
    /// Its webhook configurations that refuse writes to Drover's kinds once it has stopped.
    webhooks: &'static [&'static str],
    /// The condition under which it may keep running, if there is one.
    may_run_if: Option<&'static str>,
}

impl Original {
    pub(crate) fn of(controller: Controller) -> Self {
        let original = |name, pods| Self {
            name,
            pods,
            webhooks: &[],
            may_run_if: None,
        };
        match controller {
            Controller::Sandbox => original(
                "OpenSandbox",
                "app.kubernetes.io/name=opensandbox,control-plane=controller-manager",
            ),
            Controller::Batch => Self {
                may_run_if: Some(
                    "it was built without its batch controller, or Drover has radix.scope=without-radix-app",
                ),
                ..original("Radix", "app.kubernetes.io/name=radix-operator")
            },
            Controller::CollaSet => Self {
                webhooks: &[
                    "kusionstack-controller-manager-mutating",
                    "kusionstack-controller-manager-validating",
                ],
                ..original("KusionStack", "control-plane=kusionstack-kuperator")
            },
            Controller::ClaimSet => Self {
                may_run_if: Some("its feature gate cnPool is off, or it serves other namespaces"),
                ..original("MatrixOne", "app.kubernetes.io/name=matrixone-operator")
            },
        }
    }

    /// `pods` are those that match [`Self::pods`], and `webhooks` are all webhook configurations.
    pub(crate) fn check(&self, pods: &[Object], webhooks: &[Object]) -> Vec<Finding> {
        let name = self.name;
        let running = pods
            .iter()
            .find(|pod| pod.text("/status/phase") == "Running")
            .map(|pod| {
                let message = format!(
                    "{name}'s controller is running in the pod {}/{}",
                    pod.namespace(),
                    pod.name()
                );
                match self.may_run_if {
                    Some(condition) => Check::Original.finds(
                        Verdict::Warning,
                        format!("{message}; that is safe only if {condition}"),
                    ),
                    None => Check::Original.finds(
                        Verdict::Failed,
                        format!("{message}; stop it, or both act on the same objects"),
                    ),
                }
            });
        let left = webhooks.iter().filter(|it| self.webhooks.contains(&it.name())).map(|it| {
            let message = format!("{name}'s {} is still installed; delete it, or it refuses writes once {name} has stopped", it.target());
            Check::Original.finds(Verdict::Failed, message)
        });
        let mut findings = Vec::from_iter(running.into_iter().chain(left));
        if findings.is_empty() {
            findings.push(Check::Original.finds(
                Verdict::Passed,
                format!("nothing of {name} that would interfere was found"),
            ));
        }
        findings
    }
}
