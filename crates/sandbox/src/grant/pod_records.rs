//! Which pod a sandbox has had at each index, for pods that it makes from its template.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Stored as one string with an entry for each index, such as `3fa9c1,,done,07b2e4:2,9c01d5:`. So the records
/// of 5,000 pods fit the API server's limit for annotations beside their endpoints.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(from = "String", into = "String")]
pub(crate) struct PodRecords(pub(crate) BTreeMap<usize, PodRecord>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PodRecord {
    /// The pod has run, so it may hold the user's files.
    Started {
        /// The start of its UID.
        uid: String,
        /// How often its containers had exited when it first was ready. `None` until then.
        exits: Option<i32>,
    },
    /// Its main container has exited with code 0, so it is not made again.
    Completed,
}

const COMPLETED: &str = "done";

impl From<String> for PodRecords {
    fn from(text: String) -> Self {
        let record = |entry: &str| match entry.split_once(':') {
            None if entry == COMPLETED => PodRecord::Completed,
            None => PodRecord::Started {
                uid: entry.into(),
                exits: Some(0),
            },
            Some((uid, exits)) => PodRecord::Started {
                uid: uid.into(),
                exits: exits.parse().ok(),
            },
        };
        let entries = text
            .split(',')
            .enumerate()
            .filter(|(_, entry)| !entry.is_empty());
        Self(
            entries
                .map(|(index, entry)| (index, record(entry)))
                .collect(),
        )
    }
}

impl From<PodRecords> for String {
    fn from(PodRecords(records): PodRecords) -> Self {
        let entry = |index| match records.get(&index) {
            None => String::new(),
            Some(PodRecord::Completed) => COMPLETED.into(),
            Some(PodRecord::Started {
                uid,
                exits: Some(0),
            }) => uid.clone(),
            Some(PodRecord::Started {
                uid,
                exits: Some(exits),
            }) => format!("{uid}:{exits}"),
            Some(PodRecord::Started { uid, exits: None }) => format!("{uid}:"),
        };
        let length = records.keys().next_back().map_or(0, |last| last + 1);
        (0..length).map(entry).collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_entry_is_read_and_written_back() {
        let text = "3fa9c1,,done,07b2e4:2,9c01d5:";
        let records = PodRecords::from(text.to_owned());
        let started = |uid: &str, exits| PodRecord::Started {
            uid: uid.into(),
            exits,
        };
        let expected = [
            (0, started("3fa9c1", Some(0))),
            (2, PodRecord::Completed),
            (3, started("07b2e4", Some(2))),
            (4, started("9c01d5", None)),
        ];
        assert_eq!(records.0, expected.into());
        assert_eq!(String::from(records), text);
    }
}
