//! The objects that a job needs before it can start: Secrets, claims and the like.
//!
//! They are read when a job is about to start, not watched. A watch would take the right to list every
//! Secret, and would stream their contents through this process for the few that are ever needed.

mod reader;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use drover_core::conditions::Cause;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
pub(crate) use reader::{FRESHNESS, Reader};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Kind {
    ConfigMap,
    Deployment,
    PersistentVolumeClaim,
    Pod,
    RadixRegistration,
    Secret,
    SecretProviderClass,
}

/// The text in it must be a [legal name](drover_core::names::is_dns_subdomain).
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Query {
    Named(Kind, String),
    /// Those whose label `radix-component` has this value.
    OfComponent(Kind, String),
    /// The pods of the Job with this UID.
    PodsOfJob(String),
}

/// What is kept of an object. Of a Secret's data, that is only the keys.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Found {
    #[serde(deserialize_with = "labels_only")]
    pub(crate) metadata: ObjectMeta,
    pub(crate) data: BTreeMap<String, IgnoredAny>,
    pub(crate) spec: Value,
}

/// Tools copy a Secret's data into its annotations.
fn labels_only<'de, D: serde::Deserializer<'de>>(metadata: D) -> Result<ObjectMeta, D::Error> {
    Ok(ObjectMeta {
        annotations: None,
        ..drover_core::meta::slim(metadata)?
    })
}

impl Found {
    pub(crate) fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Answer {
    /// Empty if there is no such object, or no such kind.
    pub(crate) found: Result<Arc<[Found]>, Cause>,
    /// One that is not still explains a wait, but starts no job.
    pub(crate) is_fresh: bool,
}

/// Why a job cannot start now.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Hold {
    /// Something is being read.
    Reading,
    /// It may yet be cured.
    Waiting(Cause),
    Hopeless(Cause),
}

/// The answers so far, and the queries that need a new one.
#[derive(Debug, Default)]
pub(crate) struct Inputs {
    answers: HashMap<Query, Answer>,
    due: RefCell<Vec<Query>>,
}

impl Inputs {
    pub(crate) fn new(answers: HashMap<Query, Answer>) -> Self {
        Self {
            answers,
            due: RefCell::default(),
        }
    }

    pub(crate) fn get(&self, query: Query) -> Result<&[Found], Hold> {
        let answer = self.answers.get(&query);
        if answer.is_none_or(|answer| !answer.is_fresh) {
            self.due.borrow_mut().push(query);
        }
        answer
            .ok_or(Hold::Reading)?
            .found
            .as_deref()
            .map_err(|cause| Hold::Waiting(cause.clone()))
    }

    /// Runs `read`, and does not let it succeed on an answer that is no longer fresh.
    pub(crate) fn freshly<T>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, Hold>,
    ) -> Result<T, Hold> {
        let before = self.due.borrow().len();
        read(self).and_then(|value| {
            if self.due.borrow().len() == before {
                Ok(value)
            } else {
                Err(Hold::Reading)
            }
        })
    }

    /// As [`Self::freshly`], and an old answer begins no wait. It may prolong the one for `reason`.
    pub(crate) fn freshly_unless_told<T>(
        &self,
        reason: &str,
        read: impl FnOnce(&Self) -> Result<T, Hold>,
    ) -> Result<T, Hold> {
        let before = self.due.borrow().len();
        self.freshly(read).map_err(|hold| match hold {
            Hold::Waiting(cause) if cause.reason != reason && self.due.borrow().len() > before => {
                Hold::Reading
            }
            hold => hold,
        })
    }

    pub(crate) fn into_due(self) -> BTreeSet<Query> {
        self.due.into_inner().into_iter().collect()
    }
}
