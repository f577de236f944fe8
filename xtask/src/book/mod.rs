//! Builds the manual into a site with mdBook.
//!
//! The pages link to files outside `docs`, such as the examples. The book is therefore built from a copy
//! that keeps the repository's layout.

pub(crate) mod links;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use drover_e2e::{output_of, root};
use tokio::process::Command;

use crate::generated::read;

const MDBOOK_VERSION: &str = "0.5.2";

/// The files and directories that the site has.
const CONTENTS: [&str; 10] = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "SECURITY.md",
    "LICENSE",
    "docs",
    "examples",
    "crates/core/examples",
    "crates/runtime/examples",
    "charts/common/health.lua",
];

/// Checks the links, and builds the site.
pub(crate) async fn run() -> Result<()> {
    let mut files = Vec::new();
    for path in CONTENTS {
        add_files(path.into(), &mut files)?;
    }
    let problems = links::check(root(), &files)?;
    ensure!(problems.is_empty(), "{}", problems.join("\n"));

    let book = tempfile::tempdir()?;
    let source = book.path().join("src");
    for file in files.iter().filter(|it| !it.ends_with("SUMMARY.md")) {
        fs::create_dir_all(
            source
                .join(file)
                .parent()
                .context("a file has a directory")?,
        )?;
        fs::copy(root().join(file), source.join(file))?;
    }
    let summary = read(&root().join(links::SUMMARY))?;
    fs::write(
        source.join("SUMMARY.md"),
        summary.replace("](", "](docs/").replace("docs/../", ""),
    )?;
    fs::rename(source.join("docs/book.toml"), book.path().join("book.toml"))?;
    fs::rename(source.join("docs/book.css"), book.path().join("book.css"))?;

    let site = crate::output_directory("book")?;
    let mut mdbook =
        Command::new(drover_cluster::conda_program("mdbook", "mdbook", MDBOOK_VERSION).await?);
    mdbook
        .arg("build")
        .arg(book.path())
        .arg("--dest-dir")
        .arg(&site);
    output_of(mdbook).await?;
    println!("{}", site.join("index.html").display());
    Ok(())
}

/// Adds the file at `path`, or those below it. Paths are relative to the repository's root.
fn add_files(path: PathBuf, files: &mut Vec<PathBuf>) -> Result<()> {
    if !root().join(&path).is_dir() {
        files.push(path);
        return Ok(());
    }
    for entry in fs::read_dir(root().join(&path))? {
        add_files(path.join(entry?.file_name()), files)?;
    }
    Ok(())
}
