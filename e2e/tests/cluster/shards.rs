//! Tests of two replicas of a controller that split its objects by label. The objects of one
//! replica are its shard.

use anyhow::Result;
use drover_e2e::{Binary, Json, TestEnv, cases, faults::Proxy, manifests};
use futures::future::try_join_all;
use serde_json::json;

cases! {
    Namespace: [each_object_is_reconciled_by_exactly_one_of_two_replicas],
}

const SHARDS: [&str; 2] = ["left", "right"];

async fn each_object_is_reconciled_by_exactly_one_of_two_replicas(env: TestEnv) -> Result<()> {
    for binary in Binary::ALL {
        let (kind, _, settled) = binary.example();
        let (main, others): (Vec<_>, _) = manifests::example(binary)?
            .into_iter()
            .partition(|object| object["kind"] == kind.name);
        env.apply(others).await?;
        let mut shards = Vec::new();
        for shard in SHARDS {
            let proxy = Proxy::start(&env).await?;
            let selector = format!("--watch-label-selector=shard={shard}");
            shards.push((proxy.spawn(binary, &[&selector])?.ready().await?, proxy));
        }
        let serve = async |shard: &str| {
            let (name, mut object) = (format!("{shard}-{}", binary.short_name()), main[0].clone());
            object["metadata"]["labels"] = json!({"shard": shard});
            object["spec"]["template"]["metadata"]["labels"]["shard"] = shard.into();
            env.api(kind).create(&name, object).await?;
            env.api(kind).until_is(&name, settled).await
        };
        let served = try_join_all(SHARDS.map(serve)).await?;

        // A child's name starts with its parent's name, and a second create of the same child would
        // be refused.
        for (((controller, proxy), own), other) in
            shards.iter().zip(&served).zip(SHARDS.iter().rev())
        {
            controller.until_idle_after_reconciles(1.0).await?;
            let writes: Vec<_> = proxy
                .requests()
                .iter()
                .filter(|it| it.is_write())
                .map(ToString::to_string)
                .collect();
            let is_for_other_shard = |write: &String| {
                write.contains(&format!("/{other}-"))
                    || (write.starts_with("POST") && !write.ends_with("201"))
            };
            assert!(
                writes.iter().any(|write| write.contains(own.name())),
                "{writes:?}"
            );
            assert!(!writes.iter().any(is_for_other_shard), "{writes:?}");
        }
    }
    Ok(())
}
