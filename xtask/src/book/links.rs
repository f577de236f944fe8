//! Checks the links between the pages of the manual. Links to other sites are not followed.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use anyhow::Result;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::generated::read;

/// The table of contents, which must list every page.
pub(super) const SUMMARY: &str = "docs/SUMMARY.md";

pub(crate) struct Heading {
    pub(crate) text: String,
    /// The ID that GitHub and mdBook give the heading.
    pub(crate) anchor: String,
}

fn parse(page: &str) -> Parser<'_> {
    Parser::new_ext(page, Options::ENABLE_TABLES)
}

pub(crate) fn headings(page: &str) -> Vec<Heading> {
    let (mut headings, mut text) = (Vec::new(), String::new());
    for event in parse(page) {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Text(part) | Event::Code(part) => text += &part,
            Event::End(TagEnd::Heading(_)) => {
                let mut anchor = text.to_lowercase().replace(' ', "-");
                anchor.retain(|c| c.is_alphanumeric() || matches!(c, '-' | '_'));
                headings.push(Heading {
                    text: text.clone(),
                    anchor,
                });
            }
            _ => {}
        }
    }
    headings
}

/// Returns the file and the anchor of each relative link of the page at `path`.
fn targets(path: &Path, page: &str) -> Vec<(PathBuf, String)> {
    let target = |event| {
        let (Event::Start(Tag::Link { dest_url, .. }) | Event::Start(Tag::Image { dest_url, .. })) =
            event
        else {
            return None;
        };
        let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
        let mut resolved = if file.is_empty() {
            path
        } else {
            path.parent()?
        }
        .to_owned();
        for component in Path::new(file).components() {
            match component {
                Component::ParentDir if resolved.pop() => {}
                component => resolved.push(component),
            }
        }
        (!dest_url.contains("://")).then(|| (resolved, anchor.to_owned()))
    };
    parse(page).filter_map(target).collect()
}

/// Returns a message for each link that leads to none of `files` or to no heading, and for each page that the
/// table of contents lacks. `files` are relative to `root`.
pub(super) fn check(root: &Path, files: &[PathBuf]) -> Result<Vec<String>> {
    let mut pages = BTreeMap::new();
    for file in files
        .iter()
        .filter(|it| it.extension().is_some_and(|it| it == "md"))
    {
        pages.insert(file.clone(), read(&root.join(file))?);
    }
    let has_anchor = |file: &Path, anchor: &str| {
        pages
            .get(file)
            .is_some_and(|page| headings(page).iter().any(|it| it.anchor == anchor))
    };
    let (mut problems, mut listed) = (Vec::new(), BTreeSet::from([PathBuf::from(SUMMARY)]));
    for (path, page) in &pages {
        for (file, anchor) in targets(path, page) {
            if !files.contains(&file) {
                problems.push(format!(
                    "{}: the manual has no file {}",
                    path.display(),
                    file.display()
                ));
            } else if !anchor.is_empty() && !has_anchor(&file, &anchor) {
                problems.push(format!(
                    "{}: {} has no heading #{anchor}",
                    path.display(),
                    file.display()
                ));
            }
            if path == SUMMARY {
                listed.insert(file);
            }
        }
    }
    let unlisted = pages.keys().filter(|path| !listed.contains(*path));
    problems.extend(unlisted.map(|path| format!("{SUMMARY} does not list {}", path.display())));
    Ok(problems)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_missing_file_a_missing_heading_and_an_unlisted_page_are_reported() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("docs")).unwrap();
        let pages = [
            (
                "README.md",
                "# The pod's `spec`, again\n[a](#the-pods-spec-again) [b](https://example.com/x)",
            ),
            (SUMMARY, "[a](../README.md#the-pods-spec-again)"),
            (
                "docs/a.md",
                "| A |\n|---|\n| [a](../README.md#gone) ![b](b.svg) `[c](c.md)` |",
            ),
        ];
        for (path, text) in pages {
            fs::write(root.path().join(path), text).unwrap();
        }
        assert_eq!(
            check(root.path(), &pages.map(|(path, _)| path.into())).unwrap(),
            [
                "docs/a.md: README.md has no heading #gone",
                "docs/a.md: the manual has no file docs/b.svg",
                "docs/SUMMARY.md does not list docs/a.md",
            ]
        );
    }
}
