//! The names of a snapshot's images. Each namespace has one repository, and the rest is in the tag.

use drover_api::sandbox::{BatchSandbox, SandboxSnapshot};
use drover_core::meta::MetaExt;
use drover_runtime::Key;

use super::target;
use crate::{
    model::{
        hash,
        snapshots::{PAUSE_TAG_INFIX, TAG_PREFIX},
    },
    options::SnapshotOptions,
};

const TAG_LIMIT: usize = 128;

/// The image of a container. Its tag starts with the whole tag that the controller of OpenSandbox,
/// the project that defines this API, would use.
pub(super) fn of_container(
    snapshot: &SandboxSnapshot,
    sandbox: &BatchSandbox,
    container: &str,
    options: &SnapshotOptions,
) -> String {
    let is_hex = |digit| matches!(digit, '0'..='9' | 'a'..='f');
    let generation = sandbox.metadata.generation.unwrap_or(0);
    // OpenSandbox's server gives its snapshots names with this prefix and an ID.
    let infix = match snapshot.name().strip_prefix("osb-snap-") {
        _ if target::is_for_pause(snapshot, sandbox) => format!("{PAUSE_TAG_INFIX}{generation}"),
        Some(id) if id.len() == 32 && id.chars().all(is_hex) => id.to_owned(),
        _ => hash::sha256_prefix(snapshot.name(), 32),
    };
    let (key, tag) = (Key::of(snapshot), tag(snapshot, &infix, container));
    format!("{}/{}:{tag}", options.registry, key.namespace())
}

/// The image of a volume. Its name is derived from the stored image of the first container, so a
/// later edit or flag does not change it.
pub(super) fn of_volume(snapshot: &SandboxSnapshot, volume: &str) -> Option<String> {
    let (repository, first_tag) = snapshot.containers().first()?.image_uri.rsplit_once(':')?;
    let infix = first_tag.split('-').nth(1)?;
    // No container's name has a dot, so this tag cannot collide with a container's.
    let tag = tag(snapshot, infix, &format!("volume.{volume}"));
    Some(format!("{repository}:{tag}"))
}

/// The names are truncated to fit. A hash of the snapshot's UID and of the whole `part` keeps the
/// tags unique.
fn tag(snapshot: &SandboxSnapshot, infix: &str, part: &str) -> String {
    let start = format!("{TAG_PREFIX}{infix}");
    let end = hash::sha256_prefix(&format!("{}/{part}", snapshot.uid_str()), 12);
    let room = TAG_LIMIT.saturating_sub(start.len() + end.len() + 3);
    let sandbox = &snapshot.spec.sandbox_name;
    let part = &part[..part.floor_char_boundary(room.saturating_sub(sandbox.len()).max(room / 2))];
    let sandbox = &sandbox[..sandbox.floor_char_boundary(room - part.len())];
    format!("{start}-{sandbox}-{part}-{end}")
}
