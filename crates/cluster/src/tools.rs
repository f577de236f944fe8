//! Finds the programs that a [local test cluster](crate::Provider::Local) needs, and installs those
//! that are missing. Kubernetes, etcd and Helm come from conda-forge, and the rest from Debian
//! packages. The tools directory is `tools` in [`home`].

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
};

use crate::{
    Error, KubernetesVersion, Nodes, Result,
    command::{command, run},
    error::IoContext,
    home,
};

const ETCD_VERSION: &str = "3.4.16";
const CONTROL_PLANE_PROGRAMS: [&str; 5] = [
    "etcd",
    "kube-scheduler",
    "kube-apiserver",
    "kube-controller-manager",
    "kubectl",
];
const NODE_PROGRAMS: [&str; 2] = ["kubelet", "kube-proxy"];

/// Programs and their Debian packages. These are installed with the package manager, because they
/// need shared libraries.
const PACKAGES_TO_INSTALL: [(&str, &str); 2] = [("ip", "iproute2"), ("iptables", "iptables")];
/// These packages are only unpacked into the tools directory. Installing them would start services,
/// and replace the user's Docker runtime or boot-time busybox.
const PACKAGES_TO_UNPACK: [(&str, &str); 5] = [
    ("containerd", "containerd"),
    ("runc", "runc"),
    ("docker-registry", "docker-registry"),
    ("host-local", "containernetworking-plugins"),
    ("busybox", "busybox-static"),
];

pub(crate) struct Tools {
    root: PathBuf,
    search_path: Vec<PathBuf>,
    /// The version of Kubernetes that was asked for. Without one, any that is found will do.
    version: Option<KubernetesVersion>,
}

impl Tools {
    /// Creates a finder that looks for programs in the tools directory first, then on `PATH`, and
    /// then in the usual locations of node components.
    pub(crate) fn new(version: Option<KubernetesVersion>) -> Result<Self> {
        let system = [
            "/usr/sbin",
            "/sbin",
            "/usr/lib/cni",
            "/usr/libexec/cni",
            "/opt/cni/bin",
        ]
        .map(PathBuf::from);
        let path = env::var_os("PATH").unwrap_or_default();
        Ok(Self::with_search_path(
            home()?.join("tools"),
            env::split_paths(&path).chain(system),
            version,
        ))
    }

    fn with_search_path(
        root: PathBuf,
        system_path: impl Iterator<Item = PathBuf>,
        version: Option<KubernetesVersion>,
    ) -> Self {
        let own = ["usr/bin", "usr/sbin", "bin", "usr/lib/cni"]
            .map(|directory| root.join("node").join(directory));
        let search_path = [Self::kubernetes_prefix(&root, version).join("bin")]
            .into_iter()
            .chain(own)
            .chain(system_path)
            .collect();
        Self {
            root,
            search_path,
            version,
        }
    }

    fn kubernetes_prefix(root: &Path, version: Option<KubernetesVersion>) -> PathBuf {
        root.join(format!("kubernetes-{}", version.unwrap_or_default()))
    }

    pub(crate) fn find(&self, program: &str) -> Option<PathBuf> {
        self.search_path
            .iter()
            .map(|directory| directory.join(program))
            .find(|path| path.is_file())
    }

    pub(crate) fn get(&self, program: &str) -> Result<PathBuf> {
        self.find(program)
            .ok_or_else(|| Error::Prerequisite(format!("install {program} and put it on PATH")))
    }

    /// Returns the `PATH` for components, which start other programs by name.
    pub(crate) fn path_variable(&self) -> std::ffi::OsString {
        env::join_paths(&self.search_path).unwrap_or_default()
    }

    async fn lock(&self) -> Result<File> {
        let lock = fs::create_dir_all(&self.root)
            .and_then(|()| File::open(&self.root))
            .context("create the directory for tools")?;
        let locked = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await;
        locked
            .unwrap_or_else(|error| Err(error.into()))
            .context("lock the directory for tools")
    }

    pub(crate) async fn conda_program(
        &self,
        name: &str,
        package: &str,
        version: &str,
    ) -> Result<PathBuf> {
        let _guard = self.lock().await?;
        let prefix = self.root.join(format!("{name}-{version}"));
        let program = prefix.join("bin").join(name);
        if incomplete_marker(&prefix).exists() || !program.is_file() {
            let (what, packages) = (
                format!("{name} {version}"),
                [format!("{package}={version}")],
            );
            self.install_from_conda(&what, &prefix, packages).await?;
        }
        Ok(program)
    }

    /// Returns a program. If it is missing, the system's `package` is unpacked, but not installed.
    pub(crate) async fn find_or_unpack(
        &self,
        program: &str,
        package: &'static str,
    ) -> Result<PathBuf> {
        let _guard = self.lock().await?;
        self.install_packages(&[], &[(program, package)]).await?;
        self.get(program)
    }

    /// Installs the programs that a cluster with these nodes needs and the machine lacks.
    pub(crate) async fn install(&self, nodes: Nodes) -> Result<()> {
        let _guard = self.lock().await?;
        self.install_kubernetes(nodes).await?;
        if nodes == Nodes::Real {
            self.install_packages(&PACKAGES_TO_INSTALL, &PACKAGES_TO_UNPACK)
                .await
        } else {
            Ok(())
        }
    }

    async fn install_kubernetes(&self, nodes: Nodes) -> Result<()> {
        let prefix = Self::kubernetes_prefix(&self.root, self.version);
        let node: &[&str] = if nodes == Nodes::Real {
            &NODE_PROGRAMS
        } else {
            &[]
        };
        let mut needed = CONTROL_PLANE_PROGRAMS.iter().chain(node);
        let is_usable = |path: PathBuf| self.version.is_none() || path.starts_with(&prefix);
        if !incomplete_marker(&prefix).exists()
            && needed.all(|program| self.find(program).is_some_and(is_usable))
        {
            return Ok(());
        }
        let version = self.version.unwrap_or_default();
        let parts = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}"));
        let what = format!("Kubernetes {version} and etcd {ETCD_VERSION}");
        self.install_from_conda(
            &what,
            &prefix,
            parts.into_iter().chain([format!("etcd={ETCD_VERSION}")]),
        )
        .await
    }

    async fn install_from_conda(
        &self,
        what: &str,
        prefix: &Path,
        packages: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        let conda = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(|program| self.find(program));
        let conda = conda.ok_or_else(|| {
            Error::Prerequisite(format!(
                "install micromamba (or conda) and put it on PATH: it is needed to fetch {what}"
            ))
        })?;
        eprintln!(
            "Installing {what} from conda-forge into {}",
            prefix.display()
        );
        fs::write(incomplete_marker(prefix), "").context("begin the installation")?;
        let _ = fs::remove_dir_all(prefix);
        let mut create = command(
            conda,
            [
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel",
                "conda-forge",
            ],
        );
        create.arg("--prefix").arg(prefix).args(packages);
        run(create).await?;
        fs::remove_file(incomplete_marker(prefix)).context("end the installation")
    }

    async fn install_packages(
        &self,
        installed: &[(&str, &'static str)],
        unpacked: &[(&str, &'static str)],
    ) -> Result<()> {
        let (to_install, to_unpack) = (
            self.missing_packages(installed).await,
            self.missing_packages(unpacked).await,
        );
        if to_install.is_empty() && to_unpack.is_empty() {
            return Ok(());
        }
        let Some(apt) = self.find("apt-get") else {
            let packages = [to_install, to_unpack].concat().join(", ");
            return Err(Error::Prerequisite(format!(
                "install this system's packages for {packages}, or pass --simulated"
            )));
        };
        let apt = |args: &[&str]| {
            let mut apt = command(&apt, args);
            apt.env("DEBIAN_FRONTEND", "noninteractive");
            apt
        };
        // The error is ignored: one broken source fails the update but leaves the others usable. A
        // missing package fails below.
        let _ = run(apt(&["update"])).await;
        if !to_install.is_empty() {
            eprintln!("Installing {} with apt-get", to_install.join(", "));
            run(apt(&[
                &["install", "--yes", "--no-install-recommends"],
                &*to_install,
            ]
            .concat()))
            .await?;
        }
        if to_unpack.is_empty() {
            return Ok(());
        }

        let (node, staging) = (self.root.join("node"), self.root.join("staging"));
        eprintln!(
            "Unpacking the system's packages {} into {}",
            to_unpack.join(", "),
            node.display()
        );
        let _ = fs::remove_dir_all(&staging);
        fs::create_dir(&staging).context("create a directory for packages")?;
        let mut download = apt(&[&["download"], &*to_unpack].concat());
        download.current_dir(&staging);
        run(download).await?;
        let packages: Vec<_> = fs::read_dir(&staging)
            .context("list the packages")?
            .flatten()
            .map(|entry| entry.path())
            .collect();
        let files = staging.join("files");
        for package in packages {
            run(command(
                "dpkg-deb",
                [Path::new("--extract"), &package, &files],
            ))
            .await?;
        }
        // The files are hard-linked, so that an interruption cannot leave a partly written program.
        run(command("cp", [Path::new("-alfT"), &files, &node])).await?;
        fs::remove_dir_all(&staging).context("remove the packages")
    }

    async fn missing_packages(&self, programs: &[(&str, &'static str)]) -> Vec<&'static str> {
        let mut packages = Vec::new();
        for &(program, package) in programs {
            let usable = match self.find(program) {
                // busybox must be static, because it goes into images without libraries. ldd fails
                // for a static program.
                Some(path) if program == "busybox" => run(command("ldd", [path])).await.is_err(),
                found => found.is_some(),
            };
            if !usable {
                packages.push(package);
            }
        }
        packages
    }
}

/// Returns the path of a marker file that exists during an installation, so that an interrupted
/// installation is redone.
fn incomplete_marker(prefix: &Path) -> PathBuf {
    prefix.with_added_extension("unfinished")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine_with(programs: &[&str]) -> (tempfile::TempDir, Tools) {
        let scratch = tempfile::tempdir().unwrap();
        programs
            .iter()
            .for_each(|program| fs::write(scratch.path().join(program), "").unwrap());
        let tools = Tools::with_search_path(
            scratch.path().join("tools"),
            [scratch.path().to_owned()].into_iter(),
            None,
        );
        (scratch, tools)
    }

    #[tokio::test]
    async fn existing_programs_are_used() {
        let (scratch, tools) = machine_with(&CONTROL_PLANE_PROGRAMS);
        tools.install(Nodes::Simulated).await.unwrap();
        assert_eq!(tools.get("etcd").unwrap(), scratch.path().join("etcd"));
    }

    #[tokio::test]
    async fn existing_programs_are_not_used_for_a_chosen_version() {
        let (_scratch, mut tools) = machine_with(&CONTROL_PLANE_PROGRAMS);
        tools.version = "1.30".parse().ok();
        let error = tools.install(Nodes::Simulated).await.unwrap_err();
        assert!(
            error.to_string().contains("fetch Kubernetes 1.30"),
            "{error}"
        );
    }

    #[tokio::test]
    async fn the_error_names_programs_that_cannot_be_installed() {
        let (_scratch, tools) = machine_with(&CONTROL_PLANE_PROGRAMS);
        assert!(
            tools
                .install(Nodes::Real)
                .await
                .unwrap_err()
                .to_string()
                .starts_with("install micromamba")
        );
        let (_scratch, tools) = machine_with(
            &[
                &CONTROL_PLANE_PROGRAMS[..],
                &NODE_PROGRAMS,
                &["ip", "containerd", "docker-registry", "host-local"],
            ]
            .concat(),
        );
        assert!(
            tools
                .install(Nodes::Real)
                .await
                .unwrap_err()
                .to_string()
                .contains("for iptables, runc, busybox-static,")
        );
    }
}
