//! The names of a snapshot's images. Each namespace has one repository, and the rest is in the tag.

use drover_core::meta::MetaExt;
use drover_runtime::Key;
use sha2::{Digest, Sha256};

use super::pin;
use crate::{
    api::{BatchSandbox, SandboxSnapshot},
    options::SnapshotOptions,
};

const TAG_LIMIT: usize = 128;

pub(super) fn hash(text: &str, digits: usize) -> String {
    Sha256::digest(text)
        .iter()
        .take(digits / 2)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// The tag starts with OpenSandbox's whole tag.
pub(super) fn of_container(
    snapshot: &SandboxSnapshot,
    sandbox: &BatchSandbox,
    container: &str,
    options: &SnapshotOptions,
) -> String {
    let is_id = |id: &&str| {
        id.len() == 32
            && id
                .bytes()
                .all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
    };
    let label = match snapshot.name().strip_prefix("osb-snap-").filter(is_id) {
        _ if pin::is_for_pause(snapshot, sandbox) => {
            format!("gen{}", sandbox.metadata.generation.unwrap_or(0))
        }
        Some(id) => id.to_owned(),
        None => hash(snapshot.name(), 32),
    };
    format!(
        "{}/{}:{}",
        options.registry,
        Key::of(snapshot).namespace(),
        tag(snapshot, &label, container)
    )
}

/// It goes by the stored image of the first container, so a later edit or flag does not change it.
pub(super) fn of_volume(snapshot: &SandboxSnapshot, volume: &str) -> Option<String> {
    let (repository, first_tag) = snapshot.containers().first()?.image_uri.rsplit_once(':')?;
    // No container's name has a dot.
    Some(format!(
        "{repository}:{}",
        tag(
            snapshot,
            first_tag.split('-').nth(1)?,
            &format!("volume.{volume}")
        )
    ))
}

/// The names are cut to fit. The hash of the snapshot's UID and the whole of `part` keeps tags apart.
fn tag(snapshot: &SandboxSnapshot, label: &str, part: &str) -> String {
    let (start, end) = (
        format!("snap-{label}"),
        hash(&format!("{}/{part}", snapshot.uid_str()), 12),
    );
    let (room, sandbox) = (
        TAG_LIMIT.saturating_sub(start.len() + end.len() + 3),
        &snapshot.spec.sandbox_name,
    );
    let part = &part[..part.floor_char_boundary(room.saturating_sub(sandbox.len()).max(room / 2))];
    format!(
        "{start}-{}-{part}-{end}",
        &sandbox[..sandbox.floor_char_boundary(room - part.len())]
    )
}
