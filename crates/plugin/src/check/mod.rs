//! The checks of an installation. Each turns objects that have been read into findings, and does no I/O.

pub(crate) mod crds;
pub(crate) mod originals;
pub(crate) mod permissions;
pub(crate) mod replicas;

use serde::Serialize;

/// The result of one check. Its serialized form is the output of `-o json`.
#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) check: Check,
    pub(crate) result: Verdict,
    pub(crate) message: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) enum Check {
    #[serde(rename = "CRDs")]
    Crds,
    Replicas,
    Leader,
    Version,
    Permissions,
    Original,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub(crate) enum Verdict {
    Passed,
    /// The check does not apply, or the user may not read what it needs.
    Skipped,
    /// The controller works, but not fully or not in every case.
    Warning,
    Failed,
}

impl Check {
    pub(crate) fn finds(self, result: Verdict, message: impl Into<String>) -> Finding {
        Finding {
            check: self,
            result,
            message: message.into(),
        }
    }
}

/// Joins the first few `items` for a message, and counts the others.
fn first_few(items: &[String]) -> String {
    const SHOWN: usize = 5;
    match items.split_at_checked(SHOWN) {
        Some((first, others @ [_, ..])) => {
            format!("{} and {} more", first.join(", "), others.len())
        }
        _ => items.join(", "),
    }
}
