//! Writes generated files, or checks that they are current.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use drover_e2e::root;

/// The contents of generated files. `None` stands for a file that must not exist.
#[derive(Default)]
pub(crate) struct Generated(BTreeMap<PathBuf, Option<String>>);

impl Generated {
    /// Declares that `directory` holds only generated files, so that any other is removed.
    pub(crate) fn own_directory(&mut self, directory: &Path) {
        for file in fs::read_dir(directory).into_iter().flatten().flatten() {
            if file.path().is_dir() {
                self.own_directory(&file.path());
            } else {
                self.0.entry(file.path()).or_default();
            }
        }
    }

    pub(crate) fn add(&mut self, path: PathBuf, text: String) {
        self.0.insert(path, Some(text));
    }

    /// Writes the files. With `check`, only fails if one is out of date, and names the xtask `command`.
    pub(crate) fn write(mut self, check: bool, command: &str) -> Result<()> {
        self.0
            .retain(|path, text| fs::read_to_string(path).ok() != *text);
        for (path, text) in self.0 {
            let shown = path.strip_prefix(root())?.display();
            ensure!(
                !check,
                "{shown} is out of date; run `cargo xtask {command}`"
            );
            fs::create_dir_all(path.parent().context("a file has a directory")?)?;
            match text {
                Some(text) => fs::write(&path, text)?,
                None => fs::remove_file(&path)?,
            }
            println!("Updated {shown}");
        }
        Ok(())
    }
}

/// Reads a source of generated files.
pub(crate) fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
