//! The `convert` command, which prints the CollaSet for a Deployment or a StatefulSet. It changes nothing.

use crate::{
    cli::{Format, ObjectArgs},
    cluster::Cluster,
    convert::{from_deployment, from_stateful_set},
    error::Error,
    kind::Kind,
    kubectl::Kubectl,
    revisions,
    target::{self, Target},
    terminal,
};

pub(super) const KINDS: &[Kind] = &[Kind::Deployment, Kind::StatefulSet];

pub(super) fn source(args: &ObjectArgs) -> Result<Target, Error> {
    let (kind, name) = target::split(&args.kind, args.name.as_deref())?;
    let kind = Kind::among(KINDS, kind).ok_or(Error::WrongKind("convert", KINDS))?;
    Ok(Target {
        kind,
        name: target::validate_name("name", name.ok_or(Error::NoName(kind))?)?,
    })
}

pub(super) async fn run(
    cluster: &Cluster,
    kubectl: &Kubectl,
    target: &Target,
    is_script: bool,
    output: Option<Format>,
) -> Result<(), Error> {
    let (source, namespace) = (cluster.get(target).await?, Some(&*cluster.namespace));
    let conversion = if target.kind == Kind::Deployment {
        from_deployment(&source)
    } else {
        let mut pods = cluster.list(Kind::Pod, namespace).await?;
        pods.retain(|pod| pod.is_controlled_by(&source));
        let pvcs = cluster.list(Kind::PersistentVolumeClaim, namespace).await?;
        from_stateful_set(
            &source,
            &pods,
            &pvcs,
            &revisions::list(cluster, &source).await?,
        )
    };
    let conversion = conversion.map_err(|source| Error::Convert {
        target: target.clone(),
        source,
    })?;
    let flags = [format!("-n {}", cluster.namespace)]
        .into_iter()
        .chain(kubectl.cluster_flags());
    let mut lines = conversion.script(&Vec::from_iter(flags).join(" "));
    if is_script {
        return terminal::print_lines(lines.iter().map(String::as_str));
    }
    if output != Some(Format::Json) {
        let name = &target.name;
        lines.insert(0, format!("Save this as {name}.yaml, and take these steps. With --script, convert prints them alone."));
        let comments = lines
            .iter()
            .map(|line| format!("# {}\n", terminal::sanitize(line)));
        terminal::print(&comments.collect::<String>())?;
    }
    terminal::print_as(output.unwrap_or(Format::Yaml), &conversion.set)
}
