//! The `status` command. It lists objects with their health, or shows one object as a tree of its
//! descendants, with the root cause if the object is unhealthy. [`crate::report`] builds the trees.

use std::slice;

use drover_core::{health::Code, text::error_chain};
use futures::{StreamExt, future::join_all, stream};
use jiff::Timestamp;

use super::status_watch;
use crate::{
    cli::{Format, StatusArgs},
    cluster::Cluster,
    connection::Connection,
    diagnosis::{self, Evidence},
    error::Error,
    kind::Kind,
    object::Object,
    render::{self, Detail},
    sandbox::{self, TaskPhase},
    target::{self, Target},
    terminal,
};

/// The number of namespaces whose descendants are listed at once.
const NAMESPACE_CONCURRENCY: usize = 4;

/// What to show of one object's tree.
#[derive(Clone, Copy)]
pub(super) struct View {
    /// Whether to show only the failed jobs of a batch, or the failed tasks of a sandbox.
    pub(super) only_failed: bool,
    pub(super) detail: Detail,
    pub(super) output: Option<Format>,
}

impl View {
    /// Renders the tree of `root`, with its tasks and the log of the container at fault.
    pub(super) async fn render(
        self,
        cluster: &Cluster,
        root: &Object,
        evidence: &Evidence,
    ) -> Result<String, Error> {
        let mut tree = evidence.tree(root, &diagnosis::elections(cluster).await);
        tree.tasks = sandbox::tasks(root, &evidence.pods());
        diagnosis::add_log(cluster, &mut tree).await;
        if self.only_failed {
            tree.children.retain(|job| job.status == Code::Degraded);
            tree.tasks.retain(|task| task.phase == TaskPhase::Failed);
        }
        match self.output {
            Some(format) => terminal::serialize(format, &tree),
            None => render::tree(&tree, self.detail),
        }
    }
}

pub(super) async fn run(
    connection: &Connection,
    args: StatusArgs,
    all_namespaces: bool,
    output: Option<Format>,
) -> Result<(), Error> {
    let parsed = args
        .kind
        .map(|kind| target::parse(&kind, args.name.as_deref()));
    let mut target = match parsed.transpose()? {
        Some((kind, Some(name))) => Target { kind, name },
        _ if args.watch => return Err(Error::WatchOfList),
        list if args.failed => {
            return Err(Error::NoName(
                list.map_or(Kind::RadixBatch, |(kind, _)| kind),
            ));
        }
        list => {
            let kind = list.map(|(kind, _)| kind);
            return self::list(&Cluster::connect(connection)?, kind, all_namespaces, output).await;
        }
    };
    if args.failed {
        target = target.of_kind("--failed", Kind::RUNNERS)?;
    }
    let view = View {
        only_failed: args.failed,
        detail: if args.full || args.failed {
            Detail::Full
        } else {
            Detail::Summary
        },
        output,
    };
    let cluster = Cluster::connect(connection)?;
    if args.watch {
        status_watch::run(&cluster, &target, view).await
    } else {
        show(&cluster, &target, view).await
    }
}

async fn show(cluster: &Cluster, target: &Target, view: View) -> Result<(), Error> {
    let root = cluster.get(target).await?;
    let evidence = Evidence::about(cluster, slice::from_ref(&root)).await;
    terminal::print(&view.render(cluster, &root, &evidence).await?)
}

async fn list(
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
    let elections = diagnosis::elections(cluster).await;
    let mut rows = by_namespace
        .map(async |objects| {
            Evidence::about(cluster, objects)
                .await
                .trees(objects, &elections)
        })
        .buffered(NAMESPACE_CONCURRENCY)
        .concat()
        .await;
    for row in &mut rows {
        row.children.clear();
        row.no_controller
            .iter()
            .for_each(|it| terminal::warn_once(it));
    }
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
