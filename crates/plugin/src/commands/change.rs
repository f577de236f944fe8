//! The `pause`, `resume`, `stop`, `restart`, `undo` and `set image` commands. Each patches the spec of one
//! object, and the object's controller does the rest. [`crate::edit`] computes the patches.

use crate::{
    cli::Format,
    cluster::Cluster,
    connection::Connection,
    edit::{Edit, EditError, Verb},
    error::Error,
    object::{Fields, Object},
    target::Target,
    terminal,
};

/// A patch is retried only after someone else has edited the spec, so a few attempts are enough.
const MAX_ATTEMPTS: usize = 8;

pub(super) async fn run(
    connection: &Connection,
    verb: &Verb,
    target: &Target,
    output: Option<Format>,
) -> Result<(), Error> {
    if !verb.kinds().contains(&target.kind) {
        return Err(edit_error(verb, target, EditError::WrongKind(verb.kinds())));
    }
    let (object, message) = apply(&Cluster::connect(connection)?, verb, target).await?;
    report(&object, &message, output)
}

/// Prints the changed `object`, or the `message` about it.
pub(super) fn report(object: &Object, message: &str, output: Option<Format>) -> Result<(), Error> {
    match output {
        Some(format) => terminal::print_as(format, &object.json),
        None => terminal::print(&format!(
            "{} {}\n",
            object.target(),
            terminal::sanitize(message)
        )),
    }
}

/// Patches the object, and computes a new patch after a concurrent edit. Returns the latest version
/// of the object and a message for the user.
async fn apply(cluster: &Cluster, verb: &Verb, target: &Target) -> Result<(Object, String), Error> {
    let mut object = cluster.get(target).await?;
    for _ in 0..MAX_ATTEMPTS {
        let (patch, message) = match verb
            .edit(&object)
            .map_err(|error| edit_error(verb, target, error))?
        {
            Edit::Unchanged(reason) => return Ok((object, format!("unchanged: {reason}"))),
            Edit::ClearRequest(patch) => (patch, None),
            Edit::Request(patch, message) => (patch, Some(message)),
        };
        object = match (cluster.patch(target, patch).await, message) {
            // A change of the spec raises the generation, unless the API server has dropped the field.
            (Ok(patched), Some(_))
                if patched.at("/metadata/generation") == object.at("/metadata/generation") =>
            {
                return Err(edit_error(verb, target, EditError::FieldPruned));
            }
            (Ok(patched), Some(message)) => return Ok((patched, message)),
            // The patch has only cleared an earlier request, so the next attempt makes the new
            // request.
            (Ok(patched), None) => patched,
            // A failed precondition and an invalid change get the same status code, so read the
            // object again to distinguish them.
            (Err(error), _) if matches!(error.code(), Some(409 | 422)) => {
                let latest = cluster.get(target).await?;
                if latest.uid() != object.uid() {
                    return Err(edit_error(verb, target, EditError::Recreated));
                }
                if error.code() == Some(422)
                    && latest.at("/metadata/generation") == object.at("/metadata/generation")
                {
                    return Err(error);
                }
                latest
            }
            (Err(error), _) => return Err(error),
        };
    }
    Err(edit_error(verb, target, EditError::TooManyConflicts))
}

fn edit_error(verb: &Verb, target: &Target, source: EditError) -> Error {
    Error::Edit {
        verb: verb.name(),
        target: target.clone(),
        source,
    }
}
