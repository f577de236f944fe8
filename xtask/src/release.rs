//! Builds the container images and the release archive.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use drover_e2e::{Binary, binaries, charts, images, root};
use drover_packaging::VERSION;

#[derive(Args)]
pub(crate) struct Images {
    /// Push the images under this prefix, such as registry.example.com/drover, with the `auths` of
    /// Docker's config.json [default: write archives into target/images]
    #[arg(long, value_name = "HOST/PATH")]
    push: Option<String>,
    /// The images' tag
    #[arg(long, default_value = VERSION)]
    tag: String,
    /// Allow plain HTTP, and TLS that cannot be verified
    #[arg(long, requires = "push")]
    insecure: bool,
    /// Use the development build, which is larger and slower
    #[arg(long)]
    debug: bool,
}

impl Images {
    pub(crate) async fn run(self) -> Result<()> {
        let profile = if self.debug {
            binaries::Profile::Debug
        } else {
            binaries::Profile::Release
        };
        let built = binaries::build(profile)?;
        let home = || Some(env::home_dir()?.join(".docker"));
        let credentials = env::var_os("DOCKER_CONFIG")
            .map(PathBuf::from)
            .or_else(home)
            .unwrap_or_default();
        for program in images::programs() {
            let (image, name) = (
                images::build(&built, program).await?,
                format!("{program}:{}", self.tag),
            );
            let location = match &self.push {
                Some(prefix) => {
                    let name = format!("{}/{name}", prefix.trim_end_matches('/'));
                    image
                        .push(&name, &credentials, self.insecure)
                        .await
                        .with_context(|| format!("cannot push {name}"))?;
                    format!("{name}@{}", image.digest())
                }
                None => {
                    let file = new_directory(&built, "images")?.join(format!("{program}.tar"));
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

/// Builds an archive of all programs, charts, CRDs, examples and docs, for this machine's platform.
pub(crate) async fn archive() -> Result<()> {
    let built = binaries::build(binaries::Profile::Release)?;
    let name = format!("drover-{VERSION}-{}-{}", env::consts::OS, env::consts::ARCH);
    let dist = new_directory(&built, "dist")?;
    let _ = fs::remove_dir_all(dist.join(&name));
    let [bin, packaged] = ["bin", "charts"].map(|part| dist.join(&name).join(part));
    fs::create_dir_all(&bin)?;
    for program in binaries::all() {
        fs::copy(built.join(program), bin.join(program))?;
    }
    // kubectl asks a program of this name for completions.
    std::os::unix::fs::symlink(binaries::PLUGIN, bin.join("kubectl_complete-drover"))?;
    for chart in Binary::ALL.map(charts::path) {
        let mut package = Command::new(drover_cluster::helm().await?);
        run(package
            .arg("package")
            .arg(chart)
            .arg("--destination")
            .arg(&packaged))?;
    }
    fs::copy(
        root().join("charts/common/health.lua"),
        packaged.join("health.lua"),
    )?;
    run(Command::new("cp")
        .current_dir(root())
        .args([
            "-R",
            "CHANGELOG.md",
            "LICENSE",
            "README.md",
            "crds",
            "docs",
            "examples",
        ])
        .arg(dist.join(&name)))?;
    run(Command::new("tar")
        .current_dir(&dist)
        .args(["-czf", &format!("{name}.tar.gz"), &name]))?;
    fs::remove_dir_all(dist.join(&name))?;
    println!("{}.tar.gz", dist.join(name).display());
    Ok(())
}

/// Returns an output directory inside cargo's target directory.
fn new_directory(built: &Path, name: &str) -> Result<PathBuf> {
    let directory = built.with_file_name(name);
    fs::create_dir_all(&directory)?;
    Ok(directory)
}

fn run(command: &mut Command) -> Result<()> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}
