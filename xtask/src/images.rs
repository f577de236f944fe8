//! Builds the container images for this machine's architecture.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use drover_e2e::{binaries, images};
use drover_packaging::VERSION;

use crate::Build;

#[derive(Args)]
pub(crate) struct Images {
    /// Push the images under this prefix, such as registry.example.com/drover, with Docker's login
    /// [default: write archives into target/images]
    #[arg(long, value_name = "HOST/PATH")]
    push: Option<String>,
    /// The images' tag
    #[arg(long, default_value = VERSION)]
    tag: String,
    /// Allow plain HTTP, and TLS that cannot be verified
    #[arg(long, requires = "push")]
    insecure: bool,
    #[command(flatten)]
    build: Build,
}

impl Images {
    pub(crate) async fn run(self) -> Result<()> {
        ensure!(
            cfg!(target_os = "linux"),
            "the images are made of this machine's programs, so that needs Linux; here, build the Dockerfile"
        );
        let built = binaries::build(self.build.profile())?;
        for program in binaries::all() {
            let image = images::build(&built, program).await?;
            let name = format!("{program}:{}", self.tag);
            let location = match &self.push {
                Some(prefix) => {
                    let name = format!("{}/{name}", prefix.trim_end_matches('/'));
                    image
                        .push(&name, &docker_directory(), self.insecure)
                        .await
                        .with_context(|| format!("cannot push {name}"))?;
                    format!("{name}@{}", image.digest())
                }
                None => {
                    let file = crate::output_directory("images")?.join(format!("{program}.tar"));
                    fs::write(&file, image.archive(&name)?)?;
                    file.display().to_string()
                }
            };
            println!(
                "{:5.1} MiB  {location}",
                image.size() as f64 / f64::from(1 << 20)
            );
        }
        Ok(())
    }
}

/// Returns the directory with Docker's `config.json`.
pub(crate) fn docker_directory() -> PathBuf {
    let home = || Some(env::home_dir()?.join(".docker"));
    let directory = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    directory.or_else(home).unwrap_or_default()
}
