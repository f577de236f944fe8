//! The record of the pod at each index, for a sandbox that creates its own pods. The record shows
//! whether a missing pod had run, in which case the user's files are lost.

use std::collections::BTreeMap;

use drover_core::{meta::MetaExt, pod::PodView};
use serde::{Deserialize, Serialize};

/// The records are stored as one string with an entry for each index, such as
/// `3fa9c1,,done,07b2e4:2,9c01d5:`. In that form, the records of 5,000 pods and their endpoints fit
/// the API server's limit for annotations.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(from = "String", into = "String")]
pub(crate) struct PodRecords(pub(crate) BTreeMap<usize, PodRecord>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PodRecord {
    /// The pod has run, so it may hold the user's files.
    Started {
        /// The start of the pod's UID.
        uid: String,
        /// How often the pod's containers had exited when the pod first became ready. It is `None`
        /// until then.
        exits: Option<i32>,
    },
    /// The pod's main container has exited with code 0, so the pod is not created again.
    Completed,
}

const COMPLETED: &str = "done";

impl From<String> for PodRecords {
    fn from(text: String) -> Self {
        let mut records = BTreeMap::new();
        for (index, entry) in text.split(',').enumerate() {
            let (uid, exits) = entry.split_once(':').unwrap_or((entry, "0"));
            let (uid, exits) = (uid.to_owned(), exits.parse().ok());
            match entry {
                "" => continue,
                COMPLETED => records.insert(index, PodRecord::Completed),
                _ => records.insert(index, PodRecord::Started { uid, exits }),
            };
        }
        Self(records)
    }
}

impl From<PodRecords> for String {
    fn from(PodRecords(records): PodRecords) -> Self {
        let entry = |index| match records.get(&index) {
            None => String::new(),
            Some(PodRecord::Completed) => COMPLETED.into(),
            Some(PodRecord::Started { uid, exits }) => match exits {
                Some(0) => uid.clone(),
                Some(exits) => format!("{uid}:{exits}"),
                None => format!("{uid}:"),
            },
        };
        let length = records.keys().next_back().map_or(0, |last| last + 1);
        (0..length).map(entry).collect::<Vec<_>>().join(",")
    }
}

pub(crate) fn short_uid(pod: &PodView) -> &str {
    pod.uid_str().get(..6).unwrap_or(pod.uid_str())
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
