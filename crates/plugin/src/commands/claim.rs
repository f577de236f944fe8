//! The `claim` command, which creates a CNClaim, waits for its pod and prints its address.

use std::time::Duration;

use drover_api::{
    claimset::{CNClaim, CNClaimSpec},
    service::{ServicePort, ServiceSpec},
};
use drover_core::{conditions::stored_time, text::error_chain};
use jiff::Timestamp;
use serde_json::json;

use super::wait;
use crate::{
    cli::{ClaimArgs, Format},
    cluster::Cluster,
    edit::EditError,
    error::Error,
    kind::Kind,
    object::Object,
    target, terminal,
};

pub(super) async fn run(
    cluster: &Cluster,
    args: &ClaimArgs,
    output: Option<Format>,
) -> Result<(), Error> {
    let metadata = match &args.name {
        Some(name) => json!({"name": target::validate_name("name", name)?}),
        None => {
            json!({"generateName": format!("{}-", target::validate_name("pool name", &args.pool)?)})
        }
    };
    let (spec, resource) = (spec(args), Kind::CNClaim.resource());
    let manifest = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": spec});
    let created = cluster.create(Kind::CNClaim, &manifest).await?;
    let claim = match until_bound(cluster, &created, &spec, args.timeout).await {
        Ok(claim) => claim,
        Err(error) => {
            // A claim that nobody knows of would hold the next pod for ever.
            match cluster.delete(&created).await {
                Ok(()) => terminal::note(&format!("{} deleted", created.target())),
                Err(error) => terminal::warn(&error_chain(&error)),
            }
            return Err(error);
        }
    };
    if let Some(format) = output {
        return terminal::print_as(format, &claim.json);
    }
    let status = claim.status::<CNClaim>();
    let mut summary = format!(
        "{} is bound to pod {}",
        claim.target(),
        status.binding.store.pod_name
    );
    if !status.lease_name.is_empty() {
        summary += &format!("; renew lease/{} to keep it", status.lease_name);
    }
    // Only the address goes to standard output, so that a script can use it.
    terminal::note(&terminal::sanitize(&summary));
    let address = match spec.service {
        Some(_) => status.binding.address,
        None => status.binding.pod_ip,
    };
    terminal::print(&format!("{}\n", terminal::sanitize(&address)))
}

fn spec(args: &ClaimArgs) -> CNClaimSpec {
    let seconds = |duration: Duration| duration.as_secs().clamp(1, i32::MAX as u64) as i32;
    let port = |port: &u16| ServicePort {
        name: None,
        port: (*port).into(),
        target_port: None,
        protocol: None,
    };
    let ports = Vec::from_iter(args.port.iter().map(port));
    let expire_time = |after| {
        stored_time(
            Timestamp::now()
                .checked_add(after)
                .unwrap_or(Timestamp::MAX),
        )
    };
    CNClaimSpec {
        pool_name: args.pool.clone(),
        owner_name: args.owner.clone(),
        service: (!ports.is_empty()).then_some(ServiceSpec { ports }),
        expire_time: args.expire_after.map(expire_time),
        lease_duration_seconds: args.lease.map(seconds),
        // This ends the claim if the command is interrupted while the pool has no pod.
        wait_timeout_seconds: (!args.timeout.is_zero()).then(|| seconds(args.timeout)),
        ..CNClaimSpec::default()
    }
}

async fn until_bound(
    cluster: &Cluster,
    created: &Object,
    spec: &CNClaimSpec,
    timeout: Duration,
) -> Result<Object, Error> {
    let target = created.target();
    if created.spec::<CNClaim>() != *spec {
        return Err(Error::Edit {
            verb: "create",
            target,
            source: EditError::FieldPruned,
        });
    }
    wait::until_done(cluster, &target, timeout).await?;
    cluster.get(&target).await
}
