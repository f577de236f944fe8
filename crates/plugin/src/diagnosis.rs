//! Reads what [`crate::report`] needs to explain objects: their descendants, the events, PVCs and quotas
//! of their namespace, a container's log, and the controllers' Leases.

use std::{collections::BTreeSet, slice};

use drover_core::{
    health::Code,
    text::{error_chain, shorten},
};
use drover_runtime::leader_info::CONTROLLER_LABEL;
use futures::future::{join, join_all};
use jiff::Timestamp;
use kube::api::{ListParams, LogParams};

use crate::{
    cluster::Cluster,
    controller::{self, Election},
    error::Error,
    kind::Kind,
    object::Object,
    report::{self, ChildIndex, TreeNode},
    terminal,
};

const LOG_LINES: i64 = 10;
const LOG_BYTES: i64 = 1 << 20;
const LOG_LINE_LIMIT: usize = 500;

/// The objects of one kind that match a field selector, in one namespace.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Query {
    pub(crate) kind: Kind,
    pub(crate) fields: &'static str,
}

impl Query {
    pub(crate) const WARNINGS: Self = Self {
        kind: Kind::Event,
        fields: "type=Warning",
    };

    /// The objects that can explain why another object is not healthy. Normal events say why the kubelet
    /// has stopped a container, and why a PVC has no volume.
    pub(crate) const CLUES: [Self; 5] = [
        Self::WARNINGS,
        Self {
            kind: Kind::Event,
            fields: "type=Normal,reason=Killing",
        },
        Self {
            kind: Kind::Event,
            fields: "type=Normal,involvedObject.kind=PersistentVolumeClaim",
        },
        Self::all(Kind::PersistentVolumeClaim),
        Self::all(Kind::ResourceQuota),
    ];

    pub(crate) const fn all(kind: Kind) -> Self {
        Self { kind, fields: "" }
    }

    pub(crate) fn descendants(root: &Object) -> impl Iterator<Item = Self> + use<> {
        root.kind.descendant_kinds().iter().copied().map(Self::all)
    }
}

/// The objects of one namespace that have been read.
#[derive(Default)]
pub(crate) struct Evidence {
    pub(crate) objects: Vec<Object>,
    /// Whether some descendants could not be read. An absent pod then proves nothing.
    pub(crate) is_partial: bool,
}

impl Evidence {
    /// Adds the results of `queries`. A query that fails gets only a warning, because the output is still
    /// useful without it.
    pub(crate) async fn read(
        &mut self,
        cluster: &Cluster,
        namespace: &str,
        queries: impl IntoIterator<Item = Query>,
    ) {
        let list = async |query: Query| {
            let params = ListParams::default().fields(query.fields);
            (
                query,
                cluster.list_with(query.kind, Some(namespace), params).await,
            )
        };
        for (query, list) in join_all(queries.into_iter().map(list)).await {
            match list {
                Ok(objects) => self.objects.extend(objects),
                Err(Error::NotInstalled(_)) => {}
                Err(error) => {
                    terminal::warn_once(&error_chain(&error));
                    self.is_partial |= !Query::CLUES.contains(&query);
                }
            }
        }
    }

    /// Reads what explains `roots`, which are in one namespace. Events are read only if a root is not healthy.
    pub(crate) async fn about(cluster: &Cluster, roots: &[Object]) -> Self {
        let mut queries = BTreeSet::from_iter(roots.iter().flat_map(Query::descendants));
        if roots
            .iter()
            .any(|root| report::health(root).status != Code::Healthy)
        {
            queries.extend(Query::CLUES);
        }
        let mut evidence = Self::default();
        evidence
            .read(
                cluster,
                roots.first().map_or("", Object::namespace),
                queries,
            )
            .await;
        evidence
    }

    pub(crate) fn trees(&self, roots: &[Object], elections: &[Election]) -> Vec<TreeNode> {
        let index = ChildIndex::new(&self.objects);
        roots
            .iter()
            .map(|root| self.indexed_tree(root, &index, elections))
            .collect()
    }

    pub(crate) fn tree(&self, root: &Object, elections: &[Election]) -> TreeNode {
        self.indexed_tree(root, &ChildIndex::new(&self.objects), elections)
    }

    fn indexed_tree(
        &self,
        root: &Object,
        index: &ChildIndex<'_>,
        elections: &[Election],
    ) -> TreeNode {
        let tree = TreeNode::of(root, index);
        TreeNode {
            no_controller: controller::absence(root, elections, Timestamp::now()),
            ..if self.is_partial {
                tree
            } else {
                tree.verified(root, index)
            }
        }
    }

    pub(crate) fn pods(&self) -> Vec<&Object> {
        self.objects
            .iter()
            .filter(|it| it.kind == Kind::Pod)
            .collect()
    }
}

/// Reads the Leases of Drover's controllers. Most users may not list them in all namespaces, and then get
/// those of the current namespace, or none.
pub(crate) async fn elections(cluster: &Cluster) -> Vec<Election> {
    let leases = match cluster
        .list_with(
            Kind::Lease,
            None,
            ListParams::default().labels(CONTROLLER_LABEL),
        )
        .await
    {
        Ok(leases) => leases,
        Err(_) => cluster
            .list_labelled(Kind::Lease, CONTROLLER_LABEL)
            .await
            .unwrap_or_default(),
    };
    let now = Timestamp::now();
    leases
        .iter()
        .map(|lease| Election::of(lease, now))
        .collect()
}

pub(crate) async fn tree(cluster: &Cluster, root: &Object) -> TreeNode {
    let (evidence, elections) = join(
        Evidence::about(cluster, slice::from_ref(root)),
        elections(cluster),
    )
    .await;
    evidence.tree(root, &elections)
}

/// Adds the last lines of the log of the container at fault.
pub(crate) async fn add_log(cluster: &Cluster, tree: &mut TreeNode) {
    let Some(source) = tree.cause.as_ref().and_then(|cause| cause.log.as_ref()) else {
        return;
    };
    let params = LogParams {
        container: Some(source.container.clone()),
        previous: source.is_previous,
        tail_lines: Some(LOG_LINES),
        limit_bytes: Some(LOG_BYTES),
        ..LogParams::default()
    };
    match cluster.log(&source.pod, &params).await {
        Ok(log) => {
            tree.log = log
                .lines()
                .map(|line| shorten(line, LOG_LINE_LIMIT))
                .collect()
        }
        Err(error) => terminal::warn_once(&error_chain(&error)),
    }
}
