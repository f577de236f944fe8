//! The cgroup for the containers of one test cluster, in every hierarchy that the machine has.
//! Removing the cgroup kills the containers.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::state::{kill, subdirectories};

const ROOT: &str = "/sys/fs/cgroup";

/// Lists the hierarchies. cgroup v2 has one at the root, and v1 has one below the root for each
/// controller.
fn hierarchies(root: &Path) -> Vec<PathBuf> {
    let is_hierarchy = |path: &PathBuf| path.join("cgroup.procs").exists();
    if is_hierarchy(&root.to_owned()) {
        vec![root.to_owned()]
    } else {
        subdirectories(root).filter(is_hierarchy).collect()
    }
}

/// Returns the reason why a kubelet cannot have a cgroup on this machine, or `None` if it can.
pub(super) fn unsupported_reason() -> Option<&'static str> {
    unsupported_reason_at(Path::new(ROOT))
}

fn unsupported_reason_at(root: &Path) -> Option<&'static str> {
    let is_writable = |hierarchy: &PathBuf| {
        let procs = hierarchy.join("cgroup.procs");
        fs::File::options().write(true).open(procs).is_ok()
    };
    // In cgroup v2, only the machine's root group may both hold processes and enable controllers for its
    // children. Every other group has the file `cgroup.type`, and so has the root that a container sees.
    let has_processes = fs::read(root.join("cgroup.procs")).is_ok_and(|pids| !pids.is_empty());
    if !hierarchies(root).first().is_some_and(is_writable) {
        Some("the cgroups are read-only here")
    } else if root.join("cgroup.type").exists() && has_processes {
        Some("this is a cgroup v2 container, whose root group cannot pass on its controllers")
    } else {
        None
    }
}

pub(super) fn create(name: &str) -> io::Result<()> {
    for hierarchy in hierarchies(Path::new(ROOT)) {
        // In cgroup v2, a group has only the controllers that its parent enables for its children.
        // Errors are ignored, because the kubelet reports any controller that is still missing.
        if hierarchy == Path::new(ROOT) {
            let available =
                fs::read_to_string(hierarchy.join("cgroup.controllers")).unwrap_or_default();
            for controller in available.split_whitespace() {
                let _ = fs::write(
                    hierarchy.join("cgroup.subtree_control"),
                    format!("+{controller}"),
                );
            }
        }
        fs::create_dir(hierarchy.join(name))?;
    }
    Ok(())
}

/// Kills the cgroup's processes, and returns whether the cgroup was removed. The processes take a
/// moment to exit, so the caller must retry.
pub(crate) fn try_remove(name: &str) -> bool {
    let mut is_removed = true;
    for hierarchy in hierarchies(Path::new(ROOT)) {
        is_removed &= try_remove_tree(&hierarchy.join(name));
    }
    is_removed
}

fn try_remove_tree(group: &Path) -> bool {
    if !group.exists() {
        return true;
    }
    // Thaw first: in cgroup v1 a frozen process cannot be killed, and runc freezes a container
    // while it updates the container's resources.
    let freezer = group.join("freezer.state");
    if freezer.exists() {
        let _ = fs::write(freezer, "THAWED");
    }
    let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    members
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .for_each(kill);
    let mut is_empty = true;
    for child in subdirectories(group) {
        is_empty &= try_remove_tree(&child);
    }
    is_empty && fs::remove_dir(group).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason(files: &[(&str, &str)]) -> Option<&'static str> {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("memory")).unwrap();
        for (name, text) in files {
            fs::write(root.path().join(name), text).unwrap();
        }
        unsupported_reason_at(root.path())
    }

    #[test]
    fn a_cgroup_v2_container_cannot_have_a_real_node() {
        let (processes, not_root) = (("cgroup.procs", "1\n"), ("cgroup.type", "domain\n"));
        assert!(
            reason(&[processes, not_root])
                .unwrap()
                .contains("v2 container")
        );
        assert!(reason(&[]).unwrap().contains("read-only"));
        // A v2 host, a container whose processes were moved to a child group, and v1.
        assert_eq!(reason(&[processes]), None);
        assert_eq!(reason(&[("cgroup.procs", ""), not_root]), None);
        assert_eq!(reason(&[("memory/cgroup.procs", "1\n")]), None);
    }
}
