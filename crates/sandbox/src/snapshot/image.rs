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
    let tag = tag(snapshot, infix, &volume_part(volume));
    Some(format!("{repository}:{tag}"))
}

/// Whether this controller has named `image` for `part` of `snapshot`, in the repository of the snapshot's namespace.
/// A snapshot may also list the images of another snapshot, of another controller or of an earlier release.
pub(super) fn is_own(
    snapshot: &SandboxSnapshot,
    part: &str,
    image: &str,
    options: &SnapshotOptions,
) -> bool {
    image.starts_with(&prefix(Key::of(snapshot).namespace(), options))
        && image.ends_with(&tag_end(snapshot, part))
}

/// How the name of each saved image of `namespace` starts.
pub(super) fn prefix(namespace: &str, options: &SnapshotOptions) -> String {
    format!("{}/{namespace}:{TAG_PREFIX}", options.registry)
}

/// What stands for `volume` in a tag. No container's name has a dot, so it cannot collide with a container's.
fn volume_part(volume: &str) -> String {
    format!("volume.{volume}")
}

fn tag_end(snapshot: &SandboxSnapshot, part: &str) -> String {
    hash::sha256_prefix(&format!("{}/{part}", snapshot.uid_str()), 12)
}

/// The names are truncated to fit. A hash of the snapshot's UID and of the whole `part` keeps the
/// tags unique.
fn tag(snapshot: &SandboxSnapshot, infix: &str, part: &str) -> String {
    let start = format!("{TAG_PREFIX}{infix}");
    let end = tag_end(snapshot, part);
    let room = TAG_LIMIT.saturating_sub(start.len() + end.len() + 3);
    let sandbox = &snapshot.spec.sandbox_name;
    let part = &part[..part.floor_char_boundary(room.saturating_sub(sandbox.len()).max(room / 2))];
    let sandbox = &sandbox[..sandbox.floor_char_boundary(room - part.len())];
    format!("{start}-{sandbox}-{part}-{end}")
}
