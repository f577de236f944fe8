//! Reads the objects for the checks of one controller.

use std::time::{Duration, Instant};

use drover_core::text::error_chain;
use drover_runtime::leader_info::CONTROLLER_LABEL;
use futures::{StreamExt, future::try_join_all, stream};
use jiff::Timestamp;
use kube::{api::ListParams, core::Selector};
use serde_json::json;

use super::Scope;
use crate::{
    check::{
        Check, Finding, Verdict, crds,
        originals::Original,
        permissions::{self, Permission},
        replicas,
    },
    cluster::Cluster,
    controller::{Controller, Election},
    diagnosis::{Evidence, Query},
    error::Error,
    kind::Kind,
    object::{Fields, Object},
    report::ChildIndex,
    target,
};

/// A new pod leads only once the old leader's Lease has expired, which takes 15 s by default.
const ELECTION_TIME: Duration = Duration::from_secs(25);
const REVIEW_CONCURRENCY: usize = 8;
const RELEASE_LABEL: &str = "app.kubernetes.io/instance";

pub(super) struct Examiner<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) scope: &'a Scope,
    pub(super) controller: Controller,
}

impl Examiner<'_> {
    /// Returns no findings for a controller that is neither installed nor asked for.
    pub(super) async fn findings(&self) -> Result<Vec<Finding>, Error> {
        let deployments = self.deployments().await?;
        let mut findings = or_skipped(Check::Crds, self.crds().await)?;
        for deployment in &deployments {
            findings.extend(or_skipped(
                Check::Replicas,
                self.replicas(deployment).await,
            )?);
            findings.extend(or_skipped(
                Check::Permissions,
                self.permissions(deployment).await,
            )?);
        }
        if deployments.is_empty() {
            let leaders = or_skipped(Check::Leader, self.leaders_without_deployment().await)?;
            // An original's CRDs alone are no sign that the user has installed Drover's controller.
            let is_expected = !self.scope.controllers.is_empty()
                || (self.scope.namespace.is_none()
                    && self.scope.release.is_none()
                    && findings.iter().all(|it| it.result == Verdict::Passed));
            if leaders.is_empty() && !is_expected {
                return Ok(Vec::new());
            }
            if leaders.is_empty() {
                // An uninstalled chart leaves its CRDs.
                let result = if self.scope.controllers.is_empty() {
                    Verdict::Warning
                } else {
                    Verdict::Failed
                };
                let message =
                    "no Deployment and no leader was found, so nothing seems to serve its objects";
                findings.push(Check::Replicas.finds(result, message));
            }
            findings.extend(leaders);
        }
        findings.extend(or_skipped(Check::Original, self.original().await)?);
        Ok(findings)
    }

    async fn list(
        &self,
        kind: Kind,
        namespace: Option<&str>,
        labels: &str,
    ) -> Result<Vec<Object>, Error> {
        self.cluster
            .list_with(kind, namespace, ListParams::default().labels(labels))
            .await
    }

    async fn deployments(&self) -> Result<Vec<Object>, Error> {
        let mut labels = format!("{CONTROLLER_LABEL}={}", self.controller);
        if let Some(release) = &self.scope.release {
            labels += &format!(
                ",{RELEASE_LABEL}={}",
                target::validate_name("release", release)?
            );
        }
        self.list(Kind::Deployment, self.scope.namespace.as_deref(), &labels)
            .await
    }

    async fn elections(&self, namespace: Option<&str>) -> Result<Vec<Election>, Error> {
        let labels = format!("{CONTROLLER_LABEL}={}", self.controller);
        let leases = self.list(Kind::Lease, namespace, &labels).await?;
        Ok(leases
            .iter()
            .map(|lease| Election::of(lease, Timestamp::now()))
            .collect())
    }

    /// Reads the elections until they pass `is_settled`, or for as long as a change of leader can take.
    async fn elections_once(
        &self,
        namespace: Option<&str>,
        is_settled: impl Fn(&[Election]) -> bool,
    ) -> Result<Vec<Election>, Error> {
        let deadline = Instant::now() + ELECTION_TIME;
        loop {
            let elections = self.elections(namespace).await?;
            if is_settled(&elections) || Instant::now() > deadline {
                return Ok(elections);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn crds(&self) -> Result<Vec<Finding>, Error> {
        let ours = crds::of(self.controller);
        let installed = try_join_all(ours.iter().map(|crd| {
            let params = ListParams::default()
                .fields(&format!("metadata.name={}", crd.text("/metadata/name")));
            self.cluster
                .list_with(Kind::CustomResourceDefinition, None, params)
        }));
        Ok(crds::check(&ours, &installed.await?.concat()))
    }

    async fn replicas(&self, deployment: &Object) -> Result<Vec<Finding>, Error> {
        let namespace = deployment.namespace();
        let labels =
            Selector::from_iter(deployment.strings("/spec/selector/matchLabels")).to_string();
        let pods = self.list(Kind::Pod, Some(namespace), &labels).await?;
        let mut events = Evidence::default();
        events
            .read(self.cluster, namespace, [Query::WARNINGS])
            .await;
        let mut findings = vec![replicas::check(
            deployment,
            &pods,
            &ChildIndex::new(&events.objects),
        )];
        findings.extend(or_skipped(
            Check::Leader,
            self.leader(deployment, &pods).await,
        )?);
        Ok(findings)
    }

    async fn leader(&self, deployment: &Object, pods: &[Object]) -> Result<Vec<Finding>, Error> {
        let flag = |name| replicas::flag(deployment, name);
        if flag("--leader-elect") != Some("true") {
            return Ok(vec![
                Check::Leader.finds(Verdict::Skipped, "leader election is off"),
            ]);
        }
        let namespace = flag("--leader-election-namespace").or(flag("--namespace"));
        let is_leading =
            |it: &Election| it.vacancy.is_none() && pods.iter().any(|pod| pod.name() == it.holder);
        let has_no_pod = deployment.count("/status/readyReplicas") == 0;
        let is_settled = |all: &[Election]| has_no_pod || all.iter().any(is_leading);
        let elections = self
            .elections_once(namespace.or(Some(deployment.namespace())), is_settled)
            .await?;
        if let Some(election) = elections.iter().find(|it| is_leading(it)) {
            return Ok(replicas::leader(election).into());
        }
        let other_holder = |it: &Election| format!("{} holds the Lease {}", it.holder, it.lease);
        let leases = elections.iter().map(|it| {
            format!(
                "; {}",
                it.vacancy.clone().unwrap_or_else(|| other_holder(it))
            )
        });
        let message = format!(
            "none of the Deployment's pods leads{}",
            String::from_iter(leases)
        );
        Ok(vec![Check::Leader.finds(Verdict::Failed, message)])
    }

    /// Returns the leaders that were not installed from a chart or its manifests.
    async fn leaders_without_deployment(&self) -> Result<Vec<Finding>, Error> {
        if self.scope.release.is_some() {
            return Ok(Vec::new());
        }
        let namespace = self.scope.namespace.as_deref();
        let mut first = self.elections(namespace).await?;
        first.retain(|it| it.vacancy.is_none() && it.is_held_by_drover);
        // A controller that loses its permissions in an uninstall cannot release its Lease. Only a renewal shows that it runs.
        let is_renewed = |it: &Election| {
            it.vacancy.is_none()
                && first
                    .iter()
                    .any(|old| old.lease == it.lease && old.renewed != it.renewed)
        };
        let is_settled =
            |all: &[Election]| all.iter().filter(|it| is_renewed(it)).count() == first.len();
        let elections = self.elections_once(namespace, is_settled).await?;
        Ok(elections
            .iter()
            .filter(|it| is_renewed(it))
            .flat_map(replicas::leader)
            .collect())
    }

    async fn permissions(&self, deployment: &Object) -> Result<Vec<Finding>, Error> {
        let Some(needed) = Permission::needed_by(deployment) else {
            return Ok(vec![Check::Permissions.finds(
                Verdict::Skipped,
                "the Deployment does not list the permissions that it needs",
            )]);
        };
        let review = async |permission: &Permission| {
            // Someone who administers only a namespace may ask only about that namespace.
            let kind = match permission.namespace {
                Some(_) => Kind::LocalSubjectAccessReview,
                None => Kind::SubjectAccessReview,
            };
            let (resource, namespace) = (kind.resource(), permission.namespace.as_deref());
            let review = json!({"apiVersion": resource.api_version, "kind": resource.kind, "spec": permission.review(deployment)});
            let answer = self.cluster.post(kind, namespace, &review, "").await?;
            Ok::<_, Error>((*answer.at("/status/allowed") != true).then(|| permission.to_string()))
        };
        let answers: Vec<_> = stream::iter(&needed)
            .map(review)
            .buffered(REVIEW_CONCURRENCY)
            .collect()
            .await;
        let (answers, errors): (Vec<_>, Vec<_>) = answers.into_iter().partition(Result::is_ok);
        let missing = Vec::from_iter(answers.iter().flatten().flatten().cloned());
        let mut findings = Vec::from_iter(
            (!answers.is_empty()).then(|| permissions::check(deployment, answers.len(), &missing)),
        );
        // The user may be allowed to ask about only some namespaces.
        if let Some(Err(error)) = errors.into_iter().next() {
            findings.extend(or_skipped(Check::Permissions, Err(error))?);
        }
        Ok(findings)
    }

    async fn original(&self) -> Result<Vec<Finding>, Error> {
        let original = Original::of(self.controller);
        let pods = self.list(Kind::Pod, None, original.pods).await?;
        let kinds = [
            Kind::MutatingWebhookConfiguration,
            Kind::ValidatingWebhookConfiguration,
        ];
        let webhooks = try_join_all(kinds.map(|kind| self.cluster.list(kind, None))).await?;
        Ok(original.check(&pods, &webhooks.concat()))
    }
}

/// Turns a forbidden request into a finding, so that a user with fewer permissions gets the other checks.
fn or_skipped(check: Check, findings: Result<Vec<Finding>, Error>) -> Result<Vec<Finding>, Error> {
    match findings {
        Err(error) if error.code() == Some(403) => {
            Ok(vec![check.finds(Verdict::Skipped, error_chain(&error))])
        }
        findings => findings,
    }
}
