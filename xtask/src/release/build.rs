//! Builds the files of a release that depend on the platform.

use std::{env, fs, path::Path};

use anyhow::Result;
use drover_e2e::{Binary, binaries, images, output_of, root};
use drover_packaging::{VERSION, architecture};
use tokio::process::Command;

use super::krew;
use crate::{Build, output_directory};

pub(super) async fn run(options: Build) -> Result<()> {
    let is_linux = cfg!(target_os = "linux");
    let programs: Vec<_> = binaries::all()
        .filter(|it| is_linux || *it == binaries::PLUGIN)
        .collect();
    let built = binaries::build_only(options.profile(), &programs)?;
    let dist = output_directory("dist")?;

    let plugin = tempfile::tempdir()?;
    fs::copy(
        built.join(binaries::PLUGIN),
        plugin.path().join(binaries::PLUGIN),
    )?;
    fs::copy(root().join("LICENSE"), plugin.path().join("LICENSE"))?;
    let os = env::consts::OS.replace("macos", "darwin");
    let file = dist.join(krew::archive_name(&os, architecture()));
    pack(plugin.path(), &[binaries::PLUGIN, "LICENSE"], &file).await?;
    println!("{}", file.display());
    if !is_linux {
        return Ok(());
    }

    archive_of(&built).await?;
    let directory = output_directory(&format!("dist/images/{}", architecture()))?;
    for program in binaries::all() {
        let (image, file) = (
            images::build(&built, program).await?,
            directory.join(format!("{program}.tar")),
        );
        fs::write(&file, image.archive(&format!("{program}:{VERSION}"))?)?;
        println!("{}", file.display());
    }
    Ok(())
}

/// Builds an archive of all programs, charts, CRDs, examples and docs, for this machine's platform.
pub(crate) async fn archive() -> Result<()> {
    archive_of(&binaries::build(binaries::Profile::Release)?).await
}

async fn archive_of(built: &Path) -> Result<()> {
    let name = format!("drover-{VERSION}-{}-{}", env::consts::OS, env::consts::ARCH);
    let scratch = tempfile::tempdir()?;
    let contents = scratch.path().join(&name);
    let [bin, packaged] = ["bin", "charts"].map(|part| contents.join(part));
    fs::create_dir_all(&bin)?;
    for program in binaries::all() {
        fs::copy(built.join(program), bin.join(program))?;
    }
    // kubectl asks a program of this name for completions.
    std::os::unix::fs::symlink(binaries::PLUGIN, bin.join("kubectl_complete-drover"))?;
    // A packaged chart is a plain archive. Helm is not used, because conda-forge has none for arm64.
    fs::create_dir_all(&packaged)?;
    for chart in Binary::ALL.map(Binary::name) {
        let file = packaged.join(format!("{chart}-{VERSION}.tgz"));
        pack(&root().join("charts"), &[chart], &file).await?;
    }
    fs::copy(
        root().join("charts/common/health.lua"),
        packaged.join("health.lua"),
    )?;
    let mut copy = Command::new("cp");
    copy.current_dir(root())
        .args(["-R", "CHANGELOG.md", "LICENSE", "README.md"]);
    copy.args(["crds", "docs", "examples"]).arg(&contents);
    output_of(copy).await?;
    let file = output_directory("dist")?.join(format!("{name}.tar.gz"));
    pack(scratch.path(), &[&name], &file).await?;
    println!("{}", file.display());
    Ok(())
}

async fn pack(directory: &Path, names: &[&str], archive: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.current_dir(directory)
        .arg("-czf")
        .arg(archive)
        .args(names);
    output_of(tar).await.map(drop)
}
