//! `status`.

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
    report::{self, Family, Node},
    target::Target,
    terminal,
};

const NAMESPACES_AT_ONCE: usize = 4;

pub(super) async fn show(
    cluster: &Cluster,
    target: &Target,
    output: Option<Format>,
) -> Result<(), Error> {
    let tree = tree(cluster, &cluster.get(target).await?).await;
    match output {
        Some(Format::Json) => terminal::print_json(&tree),
        None => terminal::print(&render::tree(&tree)?),
    }
}

pub(super) async fn tree(cluster: &Cluster, root: &Object) -> Node {
    Node::of(
        root,
        &Family::new(
            &cluster
                .list_readable(root.kind.parts(), root.namespace())
                .await,
        ),
    )
}

pub(super) async fn list(
    cluster: &Cluster,
    kind: Option<Kind>,
    all_namespaces: bool,
    output: Option<Format>,
) -> Result<(), Error> {
    let namespace = (!all_namespaces).then_some(&*cluster.namespace);
    let mut objects = match kind {
        Some(kind) => cluster.list(kind, namespace).await?,
        None => everything(cluster, namespace).await?,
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
        .buffered(NAMESPACES_AT_ONCE)
        .concat()
        .await;
    match (output, namespace) {
        (Some(Format::Json), _) => return terminal::print_json(&rows),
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

/// The objects of every kind that is installed and readable. There must be one such kind.
async fn everything(cluster: &Cluster, namespace: Option<&str>) -> Result<Vec<Object>, Error> {
    let (mut lists, mut refusals) = (Vec::new(), Vec::new());
    for list in join_all(Kind::OURS.map(|kind| cluster.list(kind, namespace))).await {
        match list {
            Ok(list) => lists.push(list),
            Err(Error::NotInstalled(_)) => {}
            Err(error) if error.code() == Some(403) => refusals.push(error),
            Err(error) => return Err(error),
        }
    }
    if lists.is_empty() {
        return Err(refusals
            .into_iter()
            .next()
            .unwrap_or(Error::NothingInstalled));
    }
    refusals
        .iter()
        .for_each(|refusal| terminal::warn(&error_chain(refusal)));
    Ok(lists.into_iter().flatten().collect())
}

/// A node without children for each of the objects of one namespace. Pods are read only to find a cause.
async fn rows(cluster: &Cluster, objects: &[Object]) -> Vec<Node> {
    let unhealthy = objects
        .iter()
        .filter(|object| report::health(object).status != Code::Healthy);
    let kinds = Vec::from_iter(
        unhealthy
            .flat_map(|object| object.kind.parts())
            .copied()
            .collect::<BTreeSet<_>>(),
    );
    let parts = cluster
        .list_readable(&kinds, objects.first().map_or("", Object::namespace))
        .await;
    let family = Family::new(&parts);
    objects
        .iter()
        .map(|object| Node {
            children: Vec::new(),
            ..Node::of(object, &family)
        })
        .collect()
}
