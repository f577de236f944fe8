//! Measures what the controllers cost.

use std::sync::Arc;

use anyhow::{Result, ensure};
use drover_cluster::{Cluster, Provider};
use drover_e2e::{Binary, Lab, binaries, manifests, root};

const IDLE_LIMIT_MIB: f64 = 20.0;

/// Each controller's resident memory once its example has settled.
pub(crate) async fn run() -> Result<()> {
    let binaries = binaries::build(true)?;
    let cluster = Cluster::start(&Provider::Simulated).await?;
    manifests::install_crds(&cluster.client(), &root().join("crds")).await?;
    let lab = Lab::create(Arc::new(cluster), binaries).await?;
    let mut largest = 0.0_f64;
    for binary in Binary::ALL {
        let controller = lab.spawn(binary, &["--leader-elect"])?.ready().await?;
        let (kind, name, settled) = binary.example();
        lab.apply(manifests::example(binary)?).await?;
        lab.of(kind).until_is(name, settled).await?;
        controller.until_idle(1.0).await?;
        let resident = controller.metric("process_resident_memory_bytes").await? / f64::from(1 << 20);
        println!("{:<24} {resident:5.1} MiB resident", binary.name());
        largest = largest.max(resident);
    }
    ensure!(largest < IDLE_LIMIT_MIB, "a controller idles in more than {IDLE_LIMIT_MIB} MiB");
    Ok(())
}
