//! The cgroup that holds one cluster's containers, in each hierarchy that the machine has.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::state::{children, kill};

const ROOT: &str = "/sys/fs/cgroup";

/// Version 2 has one hierarchy at the root, and version 1 one below it for each controller.
fn hierarchies() -> Vec<PathBuf> {
    let is_hierarchy = |path: &PathBuf| path.join("cgroup.procs").exists();
    let root = PathBuf::from(ROOT);
    if is_hierarchy(&root) {
        vec![root]
    } else {
        children(&root).filter(is_hierarchy).collect()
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
        // In version 2 a group has only the controllers that its parent hands down. The kubelet
        // names any that it still lacks.
        let offered = fs::read_to_string(hierarchy.join("cgroup.controllers")).unwrap_or_default();
        for controller in offered
            .split_whitespace()
            .filter(|_| hierarchy == Path::new(ROOT))
        {
            let _ = fs::write(
                hierarchy.join("cgroup.subtree_control"),
                format!("+{controller}"),
            );
        }
        fs::create_dir(hierarchy.join(name))?;
    }
    Ok(())
}

/// Kills the group's processes, and tells whether the group is gone. They take a moment to die.
pub(crate) fn try_remove(name: &str) -> bool {
    hierarchies()
        .iter()
        .filter(|hierarchy| !try_remove_tree(&hierarchy.join(name)))
        .count()
        == 0
}

fn try_remove_tree(group: &Path) -> bool {
    if !group.exists() {
        return true;
    }
    // In version 1 a frozen process does not die, and runc freezes a container while it changes it.
    let freezer = group.join("freezer.state");
    if freezer.exists() {
        let _ = fs::write(freezer, "THAWED");
    }
    let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    members
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .for_each(kill);
    children(group)
        .filter(|child| !try_remove_tree(child))
        .count()
        == 0
        && fs::remove_dir(group).is_ok()
}
