//! The `status` command. It lists objects with their health, or shows one object as a tree of its
//! descendants, with the root cause if the object is unhealthy. [`crate::report`] builds the trees.

use std::collections::BTreeSet;

use drover_core::{health::Code, text::error_chain};
use futures::{StreamExt, future::join_all, stream};
use jiff::Timestamp;

use crate::{
    cli::Format,
    cluster::Cluster,
    error::Error,
    kind::Kind,
    object::Object,
    render,
    report::{self, ChildIndex, TreeNode},
    sandbox::{self, TaskPhase},
    target::Target,
    terminal,
};

/// The number of namespaces whose descendants are listed at once.
const NAMESPACE_CONCURRENCY: usize = 4;

pub(super) async fn show(
    cluster: &Cluster,
    target: &Target,
    output: Option<Format>,
) -> Result<(), Error> {
    print_tree(&tree(cluster, &cluster.get(target).await?).await, output)
}

/// Shows a batch with only its failed jobs, or a sandbox with only its failed tasks.
pub(super) async fn show_failed(
    cluster: &Cluster,
    target: &Target,
    output: Option<Format>,
) -> Result<(), Error> {
    let mut tree = tree(cluster, &cluster.get(target).await?).await;
    tree.children.retain(|job| job.status == Code::Degraded);
    tree.tasks.retain(|task| task.phase == TaskPhase::Failed);
    print_tree(&tree, output)
}

fn print_tree(tree: &TreeNode, output: Option<Format>) -> Result<(), Error> {
    match output {
        Some(format) => terminal::print_as(format, tree),
        None => terminal::print(&render::tree(tree)?),
    }
}

/// Lists the possible descendants of `root`, and builds its tree.
pub(super) async fn tree(cluster: &Cluster, root: &Object) -> TreeNode {
    let kinds = root.kind.descendant_kinds();
    let descendants = cluster.list_readable(kinds, root.namespace()).await;
    let pods = Vec::from_iter(descendants.iter().filter(|it| it.kind == Kind::Pod));
    TreeNode {
        tasks: sandbox::tasks(root, &pods),
        ..TreeNode::of(root, &ChildIndex::new(&descendants))
    }
}

pub(super) async fn list(
    cluster: &Cluster,
    kind: Option<Kind>,
    all_namespaces: bool,
    output: Option<Format>,
) -> Result<(), Error> {
    let namespace = if all_namespaces {
        None
    } else {
        Some(&*cluster.namespace)
    };
    let mut objects = match kind {
        Some(kind) => cluster.list(kind, namespace).await?,
        None => list_all_kinds(cluster, namespace).await?,
    };
    objects.sort_by_cached_key(|object| {
        (
            object.namespace().to_owned(),
            object.kind,
            object.name().to_owned(),
        )
    });
    let by_namespace =
        stream::iter(objects.chunk_by(|left, right| left.namespace() == right.namespace()));
    let rows = by_namespace
        .map(|objects| rows(cluster, objects))
        .buffered(NAMESPACE_CONCURRENCY)
        .concat()
        .await;
    match (output, namespace) {
        (Some(format), _) => return terminal::print_as(format, &rows),
        _ if !rows.is_empty() => {
            return terminal::print(&render::list(&rows, all_namespaces, Timestamp::now())?);
        }
        (None, Some(namespace)) => {
            terminal::note(&format!("No objects found in namespace {namespace}."))
        }
        (None, None) => terminal::note("No objects found."),
    }
    Ok(())
}

/// Lists the objects of every kind that is installed and readable. Fails if there is no such kind.
async fn list_all_kinds(cluster: &Cluster, namespace: Option<&str>) -> Result<Vec<Object>, Error> {
    let (mut lists, mut forbidden) = (Vec::new(), Vec::new());
    for list in join_all(Kind::CUSTOM.map(|kind| cluster.list(kind, namespace))).await {
        match list {
            Ok(list) => lists.push(list),
            Err(Error::NotInstalled(_)) => {}
            Err(error) if error.code() == Some(403) => forbidden.push(error),
            Err(error) => return Err(error),
        }
    }
    if lists.is_empty() {
        return Err(forbidden
            .into_iter()
            .next()
            .unwrap_or(Error::NothingInstalled));
    }
    forbidden
        .iter()
        .for_each(|error| terminal::warn(&error_chain(error)));
    Ok(lists.into_iter().flatten().collect())
}

/// Returns a tree node without children for each of `objects`, which are in one namespace.
/// Descendants are listed only if an object is unhealthy, to find its root cause.
async fn rows(cluster: &Cluster, objects: &[Object]) -> Vec<TreeNode> {
    let unhealthy = objects
        .iter()
        .filter(|object| report::health(object).status != Code::Healthy);
    let kinds = Vec::from_iter(
        unhealthy
            .flat_map(|object| object.kind.descendant_kinds())
            .copied()
            .collect::<BTreeSet<_>>(),
    );
    let descendants = cluster
        .list_readable(&kinds, objects.first().map_or("", Object::namespace))
        .await;
    let index = ChildIndex::new(&descendants);
    objects
        .iter()
        .map(|object| TreeNode {
            children: Vec::new(),
            ..TreeNode::of(object, &index)
        })
        .collect()
}
