//! Merges the files that `KUBECONFIG` lists.

use std::{env, ffi::OsStr};

use kube::config::Kubeconfig;

use crate::Error;

/// Merges the files of `list` that exist. The first file that sets a value wins.
pub(crate) fn merge(list: &OsStr) -> Result<Kubeconfig, Error> {
    let mut merged: Option<Kubeconfig> = None;
    // Only a missing file is skipped. To skip an unreadable one could choose another cluster.
    for file in env::split_paths(list).filter(|file| file.try_exists().unwrap_or(true)) {
        let mut next = Kubeconfig::read_from(file)?;
        // kubectl writes an empty string into a file that has no current context.
        next.current_context.take_if(|name| name.is_empty());
        merged = Some(merged.unwrap_or_default().merge(next)?);
    }
    merged.ok_or_else(|| Error::NoFile(list.to_owned()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn current_context(names: &[&str]) -> Result<Option<String>, Error> {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("a", "current-context: a"),
            ("b", "current-context: b"),
            ("unset", "current-context: ''"),
            ("broken", "clusters: 1"),
        ] {
            fs::write(directory.path().join(name), text).unwrap();
        }
        let list = env::join_paths(names.iter().map(|name| directory.path().join(name))).unwrap();
        Ok(merge(&list)?.current_context)
    }

    #[test]
    fn the_first_file_that_exists_and_sets_a_value_wins() {
        for names in [&["a", "b"][..], &["missing", "a"], &["unset", "a", "b"]] {
            assert_eq!(current_context(names).unwrap().unwrap(), "a", "{names:?}");
        }
    }

    #[test]
    fn a_broken_file_or_a_list_with_no_file_is_an_error() {
        assert!(matches!(
            current_context(&["broken", "a"]),
            Err(Error::Kubeconfig(_))
        ));
        assert!(matches!(
            current_context(&["missing"]),
            Err(Error::NoFile(_))
        ));
    }
}
