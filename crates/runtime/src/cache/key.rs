//! The identity of an object within its kind.

use std::{fmt, sync::Arc};

use drover_core::meta::MetaExt;
use kube::Resource;

use super::{Scope, View};

/// A namespace and a name. The namespace of a cluster-scoped object is empty.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key {
    pub(crate) namespace: Arc<str>,
    pub(crate) name: Arc<str>,
}

impl Key {
    /// The key of `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// The key of `object`.
    pub fn of(object: &impl Resource) -> Self {
        Self::in_namespace_of(object, object.name())
    }

    /// The key of `name` in the namespace of `object`.
    pub fn in_namespace_of(object: &impl Resource, name: &str) -> Self {
        Self::new(object.meta().namespace.as_deref().unwrap_or_default(), name)
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn with_name(&self, name: &str) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: name.into(),
        }
    }

    /// This key, without its namespace if `V` is cluster-scoped.
    pub(crate) fn in_scope_of<V: View>(&self) -> Self {
        if V::Scope::IS_NAMESPACED {
            self.clone()
        } else {
            Self::new("", &self.name)
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}
