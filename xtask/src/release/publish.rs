//! Pushes and signs the images and the charts of a release, and completes the files to attach to it.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use drover_cluster::conda_program;
use drover_e2e::{Binary, binaries, charts, manifests, output_of, root};
use drover_packaging::{Image, VERSION, push_index, sha256};
use serde_json::json;
use tokio::process::Command;

use super::krew;
use crate::{images::docker_directory, output_directory};

const COSIGN_VERSION: &str = "3.0.4";
const SYFT_VERSION: &str = "1.44.0";
const CHECKSUMS: &str = "SHA256SUMS";

#[derive(Args)]
pub(crate) struct Publish {
    /// The git tag of the release, which must be `v` and the workspace's version
    #[arg(long)]
    tag: String,
    /// The prefix for the images. The charts go below its path `charts`
    #[arg(long, value_name = "HOST/PATH")]
    registry: String,
    /// The address below which users will download the files of target/dist
    #[arg(long, value_name = "URL")]
    download_url: String,
    /// Sign with this key of cosign's, and record nothing in Sigstore's public log [default: sign
    /// with the workflow's identity]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Use plain HTTP for the registry
    #[arg(long)]
    insecure: bool,
}

impl Publish {
    pub(super) async fn run(mut self) -> Result<()> {
        ensure!(
            self.tag == format!("v{VERSION}"),
            "the tag is {}, but the version is {VERSION}",
            self.tag
        );
        // A repository's name has no capitals, though that of its owner on GitHub may.
        self.registry = self.registry.trim_end_matches('/').to_lowercase();
        let dist = output_directory("dist")?;
        // Whatever can fail without the registry comes first, so that it leaves nothing half published.
        let images = binaries::all().map(|program| Ok((program, read_images(&dist, program)?)));
        let images = images.collect::<Result<Vec<_>>>()?;
        let krew = krew::manifest(&self.download_url, &checksums(&dist)?)?;
        fs::write(dist.join("krew.yaml"), serde_saphyr::to_string(&krew)?)?;
        write_sbom(&dist).await?;
        let cosign = conda_program("cosign", "cosign", COSIGN_VERSION).await?;
        ensure!(
            self.key.is_none() || env::var_os("COSIGN_PASSWORD").is_some(),
            "set COSIGN_PASSWORD to the key's password, even if that is empty"
        );
        let mut packaged = Vec::new();
        for binary in Binary::ALL {
            packaged.push((binary, self.package_chart(binary, &dist).await?));
        }

        let (mut digests, mut pushed) = (BTreeMap::new(), Vec::new());
        for (program, images) in images {
            let name = format!("{}/{program}:{VERSION}", self.registry);
            let digest = push_index(&images, &name, &docker_directory(), self.insecure).await;
            let digest = digest.with_context(|| format!("cannot push {name}"))?;
            pushed.push(format!("{}/{program}@{digest}", self.registry));
            digests.insert(program, digest);
        }
        for (binary, chart) in packaged {
            let values = json!({"image": {"digest": digests[binary.name()]}});
            let manifest = charts::plain_manifest(binary, &chart, &values).await?;
            fs::write(dist.join(format!("{}.yaml", binary.name())), manifest)?;
            let digest = self.push_chart(&chart).await?;
            pushed.push(format!(
                "{}/charts/{}@{digest}",
                self.registry,
                binary.name()
            ));
        }
        let references: String = pushed.iter().map(|name| format!("{name}\n")).collect();
        fs::write(dist.join("digests.txt"), &references)?;
        let lines = checksums(&dist)?
            .into_iter()
            .map(|(name, sum)| format!("{sum}  {name}\n"));
        fs::write(dist.join(CHECKSUMS), lines.collect::<String>())?;

        self.sign(&cosign, &pushed, &dist).await?;
        println!(
            "{references}The files to attach to the release are in {}",
            dist.display()
        );
        Ok(())
    }

    /// Packages a chart with the registry as its default, and returns its path. It gets no default
    /// digest, because `helm upgrade --reuse-values` would keep that, and with it the old image.
    async fn package_chart(&self, binary: Binary, dist: &Path) -> Result<PathBuf> {
        let metadata = manifests::read(&charts::path(binary).join("Chart.yaml"))?;
        ensure!(
            metadata
                .iter()
                .all(|it| it["version"] == VERSION && it["appVersion"] == VERSION),
            "set version and appVersion to {VERSION} in the Chart.yaml of {}",
            binary.name()
        );
        let scratch = tempfile::tempdir()?;
        let mut copy = Command::new("cp");
        copy.arg("-R").arg(charts::path(binary)).arg(scratch.path());
        output_of(copy).await?;
        let chart = scratch.path().join(binary.name());
        let values = fs::read_to_string(chart.join("values.yaml"))?;
        let values = with_registry(&values, &self.registry)?;
        fs::write(chart.join("values.yaml"), values)?;
        let mut package = charts::helm_command(scratch.path()).await?;
        package
            .arg("package")
            .arg(chart)
            .arg("--destination")
            .arg(dist);
        output_of(package).await?;
        Ok(dist.join(format!("{}-{VERSION}.tgz", binary.name())))
    }

    /// Pushes a packaged chart, and returns its digest.
    async fn push_chart(&self, chart: &Path) -> Result<String> {
        let home = tempfile::tempdir()?;
        let mut push = charts::helm_command(home.path()).await?;
        push.env(
            "HELM_REGISTRY_CONFIG",
            docker_directory().join("config.json"),
        );
        push.arg("push")
            .arg(chart)
            .arg(format!("oci://{}/charts", self.registry));
        let output = push
            .args(self.insecure.then_some("--plain-http"))
            .output()
            .await?;
        // Helm's versions differ in the stream to which they print the digest.
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        let digest = text.lines().find_map(|line| line.strip_prefix("Digest: "));
        let digest = digest.with_context(|| format!("cannot push {}: {text}", chart.display()))?;
        Ok(digest.to_owned())
    }

    /// Signs each of `references` in the registry, and the file of checksums.
    async fn sign(&self, cosign: &Path, references: &[String], dist: &Path) -> Result<()> {
        let command = |verb: &str| {
            let mut command = Command::new(cosign);
            command.args([verb, "--yes"]);
            if let Some(key) = &self.key {
                command.arg("--key").arg(key);
                command.args(["--use-signing-config=false", "--tlog-upload=false"]);
            }
            command
        };
        let mut sign = command("sign");
        sign.args(self.insecure.then_some("--allow-http-registry"))
            .args(references);
        output_of(sign).await?;
        let mut sign_blob = command("sign-blob");
        sign_blob
            .arg("--bundle")
            .arg(dist.join(format!("{CHECKSUMS}.sigstore.json")));
        sign_blob.arg(dist.join(CHECKSUMS));
        output_of(sign_blob).await.map(drop)
    }
}

/// Reads the image of `program` for each architecture that has been built.
fn read_images(dist: &Path, program: &str) -> Result<Vec<Image>> {
    let mut images = Vec::new();
    for architecture in ["amd64", "arm64"] {
        let directory = dist.join("images").join(architecture);
        if directory.exists() {
            let file = directory.join(format!("{program}.tar"));
            let read = || anyhow::Ok(Image::from_archive(&fs::read(&file)?)?);
            images.push(read().with_context(|| format!("cannot read {}", file.display()))?);
        }
    }
    ensure!(
        !images.is_empty(),
        "there are no images; run `cargo xtask release build` first"
    );
    Ok(images)
}

/// Returns the SHA-256 of each file in `dist`, except for the checksums and their signature.
fn checksums(dist: &Path) -> Result<BTreeMap<String, String>> {
    let mut sums = BTreeMap::new();
    for file in fs::read_dir(dist)? {
        let file = file?;
        let name = file.file_name().to_string_lossy().into_owned();
        if file.file_type()?.is_file() && !name.starts_with(CHECKSUMS) {
            sums.insert(name, sha256(&fs::read(file.path())?));
        }
    }
    Ok(sums)
}

/// Lists the crates of `Cargo.lock` in the SPDX format.
async fn write_sbom(dist: &Path) -> Result<()> {
    let mut syft = Command::new(conda_program("syft", "syft", SYFT_VERSION).await?);
    syft.current_dir(root())
        .env("SYFT_CHECK_FOR_APP_UPDATE", "false");
    syft.args([
        "scan",
        "file:Cargo.lock",
        "--output=spdx-json",
        "--source-name=drover",
    ]);
    syft.args(["--source-version", VERSION]);
    let file = dist.join(format!("drover-{VERSION}.spdx.json"));
    Ok(fs::write(file, output_of(syft).await?)?)
}

/// Sets `image.registry` in the text of a `values.yaml`, and keeps its comments.
fn with_registry(values: &str, registry: &str) -> Result<String> {
    // The sandbox's chart has another `registry`, for snapshots, which comes before `image`.
    let (before, image) =
        values.split_at(values.find("\nimage:").context("the chart has no image")?);
    let image = image.replacen("registry: \"\"", &format!("registry: {registry:?}"), 1);
    Ok(format!("{before}{image}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_published_chart_differs_only_in_its_registry() {
        let parse = |text: &str| manifests::parse(text).unwrap().remove(0);
        for binary in Binary::ALL {
            let text = fs::read_to_string(charts::path(binary).join("values.yaml")).unwrap();
            let mut expected = parse(&text);
            expected["image"]["registry"] = json!("r.test/a");
            assert_eq!(parse(&with_registry(&text, "r.test/a").unwrap()), expected);
        }
    }
}
