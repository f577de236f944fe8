//! The reference of condition types and reasons, from the doc comments in each crate's `reasons.rs`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use drover_e2e::root;

use super::table;
use crate::{book, generated::read};

/// The title of each section, its crate, and its troubleshooting page.
const SECTIONS: [(&str, &str, &str); 5] = [
    ("All controllers", "runtime", "troubleshooting.md"),
    ("Sandboxes", "sandbox", "troubleshooting/sandbox.md"),
    ("Batches", "batch", "troubleshooting/batch.md"),
    (
        "CollaSets",
        "collaset-updater",
        "troubleshooting/collaset.md",
    ),
    ("Claims", "claimset", "troubleshooting/claims.md"),
];

pub(super) fn page() -> Result<String> {
    let mut page = "# Conditions and reasons\n\nThese names appear in `status.conditions` and in events. A name that stands for a problem links to what you\n\
                    can do about it. [Health](../health.md) explains the conditions `Ready`, `Reconciling` and `Stalled`, which all kinds have.\n".to_owned();
    for (title, directory, troubleshooting) in SECTIONS {
        let source = read(&root().join(format!("crates/{directory}/src/reasons.rs")))?;
        let headings = book::links::headings(&read(&root().join("docs").join(troubleshooting))?);
        let row = |(name, meaning): (String, String)| {
            let name = match headings
                .iter()
                .find(|it| it.text.split(", ").any(|it| it == name))
            {
                Some(heading) => format!("[`{name}`](../{troubleshooting}#{})", heading.anchor),
                None => format!("`{name}`"),
            };
            [name, meaning]
        };
        page += &format!(
            "\n## {title}\n{}",
            table(
                ["Name", "Meaning"],
                constants(&source)?.into_iter().map(row)
            )
        );
    }
    Ok(page)
}

/// Returns the value and the doc comment of each string constant in `source`.
fn constants(source: &str) -> Result<BTreeMap<String, String>> {
    let (mut found, mut comment) = (BTreeMap::new(), String::new());
    for line in source.lines() {
        if let Some(text) = line.strip_prefix("///") {
            comment += text;
        } else if let Some((_, value)) = line.split_once('"').filter(|_| line.ends_with("\";")) {
            let name = value.trim_end_matches("\";");
            ensure!(!comment.is_empty(), "the reason {name} has no doc comment");
            found.insert(name.to_owned(), std::mem::take(&mut comment));
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_constant_needs_a_doc_comment() {
        let source = "// A group.\n/// One\n/// two.\npub const A: &str =\n    \"Alpha\";\n";
        assert_eq!(constants(source).unwrap()["Alpha"], " One two.");
        assert!(constants(&format!("{source}const B: &str = \"Beta\";")).is_err());
    }
}
