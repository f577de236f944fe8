//! The names of a snapshot's images. Each namespace has one repository, and the rest is in the tag.

use drover_api::sandbox::{BatchSandbox, SandboxSnapshot};
use drover_core::meta::MetaExt;
use drover_runtime::Key;

use super::target;
use crate::{
    model::{
        hash,
        snapshots::{PAUSE_TAG_LABEL, TAG_PREFIX},
    },
    options::SnapshotOptions,
};

const TAG_LIMIT: usize = 128;

/// The image of a container. Its tag starts with the whole tag that OpenSandbox's controller would
/// use.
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
        _ if target::is_for_pause(snapshot, sandbox) => {
            format!(
                "{PAUSE_TAG_LABEL}{}",
                sandbox.metadata.generation.unwrap_or(0)
            )
        }
        Some(id) => id.to_owned(),
        None => hash::sha256_prefix(snapshot.name(), 32),
    };
    format!(
        "{}/{}:{}",
        options.registry,
        Key::of(snapshot).namespace(),
        tag(snapshot, &label, container)
    )
}

/// The image of a volume. Its name is derived from the stored image of the first container, so a
/// later edit or flag does not change it.
pub(super) fn of_volume(snapshot: &SandboxSnapshot, volume: &str) -> Option<String> {
    let (repository, first_tag) = snapshot.containers().first()?.image_uri.rsplit_once(':')?;
    // No container's name has a dot, so this tag cannot collide with a container's.
    Some(format!(
        "{repository}:{}",
        tag(
            snapshot,
            first_tag.split('-').nth(1)?,
            &format!("volume.{volume}")
        )
    ))
}

/// The names are truncated to fit. A hash of the snapshot's UID and of the whole `part` keeps the
/// tags unique.
fn tag(snapshot: &SandboxSnapshot, label: &str, part: &str) -> String {
    let (start, end) = (
        format!("{TAG_PREFIX}{label}"),
        hash::sha256_prefix(&format!("{}/{part}", snapshot.uid_str()), 12),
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
