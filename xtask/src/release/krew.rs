//! The manifest with which krew, kubectl's plugin manager, installs the plugin.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use drover_e2e::binaries::PLUGIN;
use drover_packaging::VERSION;
use serde_json::{Value, json};

pub(super) fn archive_name(os: &str, architecture: &str) -> String {
    format!("{PLUGIN}-{VERSION}-{os}-{architecture}.tar.gz")
}

/// Returns a manifest for each of the plugin's archives in `checksums`, which maps a file's name to its
/// SHA-256. Users will download the files from below `url`.
pub(super) fn manifest(url: &str, checksums: &BTreeMap<String, String>) -> Result<Value> {
    let mut platforms = Vec::new();
    for os in ["darwin", "linux"] {
        for architecture in ["amd64", "arm64"] {
            let name = archive_name(os, architecture);
            platforms.extend(checksums.get(&name).map(|sha256| {
                json!({
                    "selector": {"matchLabels": {"os": os, "arch": architecture}},
                    "uri": format!("{}/{name}", url.trim_end_matches('/')),
                    "sha256": sha256,
                    "bin": PLUGIN,
                })
            }));
        }
    }
    ensure!(!platforms.is_empty(), "there is no archive of the plugin");
    Ok(json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "drover"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Explain and operate Drover's objects",
            "description": "Shows why a sandbox, batch, CollaSet or claim set is not ready, waits for it, \
                and pauses, resumes, stops or restarts it.",
            "platforms": platforms,
        },
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_platforms_with_an_archive_are_listed() {
        let name = archive_name("darwin", "arm64");
        let checksums = [
            (name.clone(), "ab".into()),
            ("other.tgz".into(), "cd".into()),
        ]
        .into();
        assert_eq!(
            manifest("https://files.test/v1/", &checksums).unwrap()["spec"]["platforms"],
            json!([{
                "selector": {"matchLabels": {"os": "darwin", "arch": "arm64"}},
                "uri": format!("https://files.test/v1/{name}"), "sha256": "ab", "bin": "kubectl-drover",
            }])
        );
        assert!(manifest("https://files.test", &BTreeMap::new()).is_err());
    }
}
