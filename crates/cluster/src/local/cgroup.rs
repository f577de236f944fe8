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
fn hierarchies() -> Vec<PathBuf> {
    let is_hierarchy = |path: &PathBuf| path.join("cgroup.procs").exists();
    let root = PathBuf::from(ROOT);
    if is_hierarchy(&root) {
        vec![root]
    } else {
        subdirectories(&root).filter(is_hierarchy).collect()
    }
}

pub(super) fn is_writable() -> bool {
    let writable = |hierarchy: &PathBuf| {
        fs::File::options()
            .write(true)
            .open(hierarchy.join("cgroup.procs"))
            .is_ok()
    };
    hierarchies().first().is_some_and(writable)
}

pub(super) fn create(name: &str) -> io::Result<()> {
    for hierarchy in hierarchies() {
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
    for hierarchy in hierarchies() {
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
