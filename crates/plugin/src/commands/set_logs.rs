//! The `logs` command for a CollaSet. It hands the set's pods to kubectl.

use drover_api::collaset::keys::{CONTROL_LABEL, INSTANCE_ID_LABEL};

use super::sandbox_pod::container_flag;
use crate::{
    cli::LogsArgs, cluster::Cluster, error::Error, kind::Kind, kubectl::Kubectl, object::Fields,
    target::Target, terminal,
};

pub(super) async fn run(
    cluster: &Cluster,
    kubectl: &Kubectl,
    target: &Target,
    args: &LogsArgs,
) -> Result<(), Error> {
    let set = cluster.get(target).await?;
    let mut pods = cluster.list_labelled(Kind::Pod, CONTROL_LABEL).await?;
    pods.retain(|pod| pod.is_controlled_by(&set));
    let mut arguments = vec![
        format!("--follow={}", args.follow),
        format!("--previous={}", args.previous),
        format!("--tail={}", args.tail.map_or(-1, i64::from)),
    ];
    arguments.extend(container_flag(&args.container));
    match args.index {
        Some(index) => {
            let with_id = pods
                .iter()
                .filter(|pod| pod.label(INSTANCE_ID_LABEL) == index.to_string());
            let pod = with_id
                .min_by_key(|pod| pod.is_terminating())
                .ok_or_else(|| Error::NoPod {
                    target: target.clone(),
                    index,
                    cause: format!("no pod has the label {INSTANCE_ID_LABEL}={index}"),
                })?;
            arguments.push(pod.name().to_owned());
        }
        None if pods.is_empty() => {
            terminal::note(&format!("{target} has no pods."));
            return Ok(());
        }
        None => {
            // The pods of other workloads may match the set's selector, but have no instance ID.
            let selector = [set.text("/status/selector"), INSTANCE_ID_LABEL].join(",");
            arguments.extend([
                format!("--selector={}", selector.trim_start_matches(',')),
                format!("--max-log-requests={}", pods.len()),
                "--prefix".into(),
                "--ignore-errors".into(),
            ]);
        }
    }
    kubectl.run("logs", &arguments).await
}
