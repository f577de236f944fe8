//! Makes a release in two steps: `build` runs on each platform, and `publish` runs once on the files
//! of all platforms. Both work in `target/dist`.

mod build;
mod krew;
mod publish;

use std::fs;

use anyhow::Result;
pub(crate) use build::archive;
use clap::{Args, Subcommand};
use drover_e2e::{Binary, charts};
use drover_packaging::VERSION;
use serde_json::json;

use crate::{Build, output_directory};

#[derive(Subcommand)]
pub(crate) enum Task {
    /// Build this platform's plugin, and on Linux its images and its archive
    Build(Build),
    /// Push and sign the images and the charts, and write the release's remaining files
    Publish(publish::Publish),
}

impl Task {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Build(options) => build::run(options).await,
            Self::Publish(publish) => publish.run().await,
        }
    }
}

#[derive(Args)]
pub(crate) struct Manifests {
    /// The prefix under which you have pushed the images
    #[arg(long, value_name = "HOST/PATH")]
    registry: String,
    /// The images' tag
    #[arg(long, default_value = VERSION)]
    tag: String,
}

impl Manifests {
    pub(crate) async fn run(self) -> Result<()> {
        let values = json!({"image": {"registry": self.registry, "tag": self.tag}});
        for binary in Binary::ALL {
            let file = output_directory("manifests")?.join(format!("{}.yaml", binary.name()));
            fs::write(
                &file,
                charts::plain_manifest(binary, &charts::path(binary), &values).await?,
            )?;
            println!("{}", file.display());
        }
        Ok(())
    }
}
