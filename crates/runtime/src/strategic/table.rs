//! The merge keys of lists. A list that is not named here is replaced whole.
//!
//! The cluster tests compile this file on its own, to compare it with the API server's OpenAPI.

use Strategy::{Keyed, KeyedUnions, Object, Set};

/// The fields of an object that are, or lead to, lists that merge.
pub type Fields = &'static [(&'static str, Strategy)];

/// How a patch is applied to one field.
#[derive(Clone, Copy, Debug)]
pub enum Strategy {
    /// An object.
    Object(Fields),
    /// A list of scalars, which merges as a set.
    Set,
    /// A list of objects, which are matched by the field named.
    Keyed(&'static str, Fields),
    /// Like `Keyed`, for a list whose items have mutually exclusive fields, such as a volume's
    /// sources. A generated patch needs `$retainKeys` for such items. When a patch is applied, the
    /// two strategies are the same.
    KeyedUnions(&'static str, Fields),
}

/// A Pod of Kubernetes 1.34, without its status.
pub const POD: Fields = &[("metadata", Object(METADATA)), ("spec", Object(POD_SPEC))];

/// A sandbox's task template.
pub const TASK: Fields = &[(
    "spec",
    Object(&[("process", Object(&[("env", Keyed("name", &[]))]))]),
)];

const METADATA: Fields = &[("finalizers", Set), ("ownerReferences", Keyed("uid", &[]))];

const POD_SPEC: Fields = &[
    ("containers", Keyed("name", CONTAINER)),
    ("ephemeralContainers", Keyed("name", CONTAINER)),
    ("hostAliases", Keyed("ip", &[])),
    ("imagePullSecrets", Keyed("name", &[])),
    ("initContainers", Keyed("name", CONTAINER)),
    ("resourceClaims", KeyedUnions("name", &[])),
    ("schedulingGates", Keyed("name", &[])),
    ("topologySpreadConstraints", Keyed("topologyKey", &[])),
    ("volumes", KeyedUnions("name", VOLUME)),
];

const CONTAINER: Fields = &[
    ("env", Keyed("name", &[])),
    ("ports", Keyed("containerPort", &[])),
    ("volumeDevices", Keyed("devicePath", &[])),
    ("volumeMounts", Keyed("mountPath", &[])),
];

const VOLUME: Fields = &[(
    "ephemeral",
    Object(&[(
        "volumeClaimTemplate",
        Object(&[("metadata", Object(METADATA))]),
    )]),
)];

impl Strategy {
    /// The strategy of the field `name`, if `fields` has one.
    pub fn of(fields: Fields, name: &str) -> Option<Self> {
        fields
            .iter()
            .find(|(field, _)| *field == name)
            .map(|(_, strategy)| *strategy)
    }

    /// The field that identifies an item of this list.
    pub fn merge_key(self) -> Option<&'static str> {
        match self {
            Keyed(key, _) | KeyedUnions(key, _) => Some(key),
            Object(_) | Set => None,
        }
    }
}
