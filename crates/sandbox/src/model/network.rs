//! The NetworkPolicy for the `spec.network` of a sandbox or a Pool.
//!
//! The policy has no owner reference, because the garbage collector would delete it while its pods still run. The
//! [`network_policy`](crate::network_policy) reconciler deletes it after them.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::sandbox::{Egress, NAME_LABEL, Network, POOL_LABEL};
use drover_core::{
    conditions::{Cause, Readiness},
    meta::MetaExt,
};
use drover_runtime::{
    AppliedView, Cache, Index, Key, Manager, Watch, Write,
    spec::{self, invalid},
    template::PodTemplate,
};
use k8s_openapi::{
    api::networking::v1::NetworkPolicy,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::{Resource, core::SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::reasons::{self, OTHER_NETWORK_POLICIES};

/// The label of the policies that this controller makes.
const LABEL: &str = "drover.dev/network";
/// The IPv4 ranges that are not on the Internet. They hold clusters, nodes and the clouds' metadata servers.
const NOT_PUBLIC: [&str; 11] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
];
const PUBLIC_IPV6: &str = "2000::/3";
const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

pub(crate) type OwnPolicy = AppliedView<NetworkPolicy>;
type Labels = BTreeMap<String, String>;

/// The kind of object that a policy is for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Subject {
    Sandbox,
    Pool,
}

impl Subject {
    fn name_prefix(self) -> &'static str {
        match self {
            Self::Sandbox => "drover-sandbox-",
            Self::Pool => "drover-pool-",
        }
    }

    /// The label that has the object's name on each of its pods.
    fn pod_label(self) -> &'static str {
        match self {
            Self::Sandbox => NAME_LABEL,
            Self::Pool => POOL_LABEL,
        }
    }

    /// The key of the policy for the object called `name`, in the namespace of `neighbour`.
    pub(crate) fn policy_key(self, neighbour: &impl Resource, name: &str) -> Key {
        Key::in_namespace_of(neighbour, &format!("{}{name}", self.name_prefix()))
    }

    /// The key of the object of this kind that `policy` is for.
    pub(crate) fn key_of(self, policy: &OwnPolicy) -> Option<Key> {
        Some(Key::in_namespace_of(
            policy,
            policy.name().strip_prefix(self.name_prefix())?,
        ))
    }
}

/// Any NetworkPolicy, with the fields that say which pods it isolates.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = NetworkPolicy)]
pub(crate) struct AnyPolicy {
    #[serde(deserialize_with = "drover_core::meta::slim")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: AnyPolicySpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AnyPolicySpec {
    pod_selector: LabelSelector,
    policy_types: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct PolicyCaches {
    pub(crate) own: Cache<OwnPolicy>,
    pub(crate) all: Cache<AnyPolicy>,
    own_by_namespace: Index<OwnPolicy>,
    others: Index<AnyPolicy>,
    controller_namespace: Arc<str>,
}

impl PolicyCaches {
    pub(crate) fn watch(manager: &mut Manager) -> Self {
        let own = manager.watch::<OwnPolicy>(Watch::labelled(LABEL));
        let all = manager.watch::<AnyPolicy>(Watch::all());
        Self {
            own_by_namespace: own.index_by_namespace(),
            others: all.index_if(|policy| policy.label(LABEL).is_none()),
            own,
            all,
            controller_namespace: manager.client().default_namespace().into(),
        }
    }

    /// The objects of the kind `subject` whose policy may depend on `changed`.
    pub(crate) fn affected_by(&self, subject: Subject, changed: &AnyPolicy) -> Vec<Key> {
        if changed.label(LABEL).is_some() {
            return Vec::new();
        }
        let own = self.own_by_namespace.all(changed);
        own.iter()
            .filter_map(|policy| subject.key_of(policy))
            .collect()
    }

    /// `pods` finds the pods that the object's policy selects.
    pub(crate) fn observe<P: drover_runtime::View>(
        &self,
        subject: Subject,
        object: &impl MetaExt,
        pods: &Index<P>,
    ) -> ObservedPolicies {
        let existing = self.own.get(&subject.policy_key(object, object.name()));
        let is_of_another =
            |pod: &Arc<P>| pod.controller().is_none_or(|it| it.uid != object.uid_str());
        ObservedPolicies {
            has_earlier_pods: existing.is_some()
                && pods.get(object, object.name()).iter().any(is_of_another),
            existing,
            others: self.others.all(object),
            controller_namespace: self.controller_namespace.clone(),
        }
    }
}

/// The policies that concern one object.
#[derive(Default)]
pub(crate) struct ObservedPolicies {
    existing: Option<Arc<OwnPolicy>>,
    /// Whether the policy also selects pods of a deleted object of the same name.
    has_earlier_pods: bool,
    /// The namespace's policies that this controller has not made.
    others: Vec<Arc<AnyPolicy>>,
    controller_namespace: Arc<str>,
}

/// The pods that a policy is for.
pub(crate) struct SelectedPods<'a> {
    pub(crate) subject: Subject,
    pub(crate) owner: &'a str,
    pub(crate) template: Option<&'a PodTemplate>,
    /// The labels of the existing pods, where they can differ from those of the template.
    pub(crate) labels: Vec<&'a Labels>,
    /// The ports that the controller calls.
    pub(crate) controller_ports: Vec<i32>,
}

#[derive(Default)]
pub(crate) struct PolicyChange {
    pub(crate) write: Option<Write>,
    /// Why no pod may be created or handed out yet.
    pub(crate) blocker: Option<Readiness>,
    /// The cause of the condition `OtherNetworkPolicies`.
    pub(crate) others: Option<Cause>,
}

impl PolicyChange {
    /// The warning that `egress: Internet` has no effect.
    pub(crate) fn warning(&self) -> Option<Cause> {
        self.others
            .clone()
            .filter(|it| it.reason == reasons::INTERNET_NOT_OPENED)
    }
}

impl ObservedPolicies {
    /// The change for an object without a `network`.
    pub(crate) fn remove(&self) -> PolicyChange {
        let unneeded = self
            .existing
            .as_deref()
            .filter(|it| !self.has_earlier_pods && !it.is_terminating());
        PolicyChange {
            write: unneeded.map(Write::delete),
            ..PolicyChange::default()
        }
    }

    pub(crate) fn apply(&self, network: &Network, pods: &SelectedPods<'_>) -> PolicyChange {
        if let Err(cause) = validate(network, pods.template) {
            return PolicyChange {
                blocker: Some(Readiness::Stalled(cause)),
                ..PolicyChange::default()
            };
        }
        let others = self.others_that_select(pods);
        let limits_egress =
            |policy: &&AnyPolicy| policy.spec.policy_types.iter().any(|it| it == "Egress");
        let is_withheld = network.egress == Egress::Internet
            && !network.extend_other_policies
            && others.iter().any(limits_egress);

        let mut ingress: Vec<_> = network
            .allow_ingress
            .iter()
            .map(|rule| json!(rule))
            .collect();
        if !pods.controller_ports.is_empty() {
            let ports = Vec::from_iter(
                pods.controller_ports
                    .iter()
                    .map(|port| json!({"protocol": "TCP", "port": port})),
            );
            // The controller's own labels are not known, but no pod of a sandbox or a Pool is the controller.
            let mut controller = in_namespace(&self.controller_namespace);
            let lacks =
                [NAME_LABEL, POOL_LABEL].map(|key| json!({"key": key, "operator": "DoesNotExist"}));
            controller["podSelector"] = json!({"matchExpressions": lacks});
            ingress.push(json!({"from": [controller], "ports": ports}));
        }
        let mut spec = json!({
            "podSelector": {"matchLabels": {pods.subject.pod_label(): pods.owner}},
            "policyTypes": ["Ingress"],
            "ingress": ingress,
        });
        if network.egress != Egress::Open {
            let mut egress: Vec<_> = network
                .allow_egress
                .iter()
                .map(|rule| json!(rule))
                .collect();
            if network.egress == Egress::Internet && !is_withheld {
                egress.extend(internet_rules());
            }
            (spec["policyTypes"], spec["egress"]) = (json!(["Ingress", "Egress"]), json!(egress));
        }
        let name = format!("{}{}", pods.subject.name_prefix(), pods.owner);
        let policy = json!({"metadata": {"labels": {LABEL: "true"}}, "spec": spec});
        let write = Write::apply(&name, policy, self.existing.as_deref());
        let waiting = || {
            Readiness::working(
                reasons::CREATING_NETWORK_POLICY,
                format!("waiting for NetworkPolicy {name}"),
            )
        };
        PolicyChange {
            blocker: write.is_some().then(waiting),
            write,
            others: describe(&others, is_withheld),
        }
    }

    fn others_that_select(&self, pods: &SelectedPods<'_>) -> Vec<&AnyPolicy> {
        let mut of_template = pods
            .template
            .map(|it| it.labels.clone())
            .unwrap_or_default();
        of_template.insert(pods.subject.pod_label().into(), pods.owner.into());
        let selects = |policy: &&AnyPolicy| {
            let mut all = pods.labels.iter().copied().chain([&of_template]);
            spec::selector("", &policy.spec.pod_selector)
                .map_or(true, |selector| all.any(|labels| selector.matches(labels)))
        };
        self.others
            .iter()
            .map(Arc::as_ref)
            .filter(selects)
            .collect()
    }
}

/// A rule without peers allows everyone, and the API server turns a rule with a misspelt field into such a rule.
fn validate(network: &Network, template: Option<&PodTemplate>) -> Result<(), Cause> {
    let required = "is required; for any address, name the ipBlock 0.0.0.0/0";
    let mut egress = network.allow_egress.iter();
    if let Some(at) = egress.position(|rule| rule.to.as_ref().is_none_or(Vec::is_empty)) {
        return Err(invalid(
            &format!("spec.network.allowEgress[{at}].to"),
            required,
        ));
    }
    let mut ingress = network.allow_ingress.iter();
    if let Some(at) = ingress.position(|rule| rule.from.as_ref().is_none_or(Vec::is_empty)) {
        return Err(invalid(
            &format!("spec.network.allowIngress[{at}].from"),
            required,
        ));
    }
    if template.is_some_and(|it| it.spec.get("hostNetwork") == Some(&Value::Bool(true))) {
        return Err(invalid(
            "spec.network",
            "has no effect on a pod with hostNetwork",
        ));
    }
    Ok(())
}

fn in_namespace(name: &str) -> Value {
    json!({"namespaceSelector": {"matchLabels": {NAMESPACE_NAME_LABEL: name}}})
}

fn internet_rules() -> [Value; 2] {
    let public = json!([{"ipBlock": {"cidr": "0.0.0.0/0", "except": NOT_PUBLIC}}, {"ipBlock": {"cidr": PUBLIC_IPV6}}]);
    let dns = json!([{"protocol": "UDP", "port": 53}, {"protocol": "TCP", "port": 53}]);
    [
        json!({"to": public}),
        json!({"to": [in_namespace("kube-system")], "ports": dns}),
    ]
}

fn describe(others: &[&AnyPolicy], is_withheld: bool) -> Option<Cause> {
    let names = Vec::from_iter(others.iter().map(|policy| policy.name())).join(", ");
    if is_withheld {
        let message = format!(
            "egress: Internet allows nothing, because other NetworkPolicies limit the egress of the pods: {names}; \
             set spec.network.extendOtherPolicies to allow the Internet as well"
        );
        return Some(Cause::new(reasons::INTERNET_NOT_OPENED, message));
    }
    let message =
        format!("whatever these NetworkPolicies allow is allowed for the pods too: {names}");
    (!others.is_empty()).then(|| Cause::new(OTHER_NETWORK_POLICIES, message))
}
