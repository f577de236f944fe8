//! `pause`, `resume`, `stop` and `restart`.

use crate::{
    cli::{Connection, Format},
    cluster::Cluster,
    edit::{Edit, Refusal, Verb},
    error::Error,
    object::{Fields, Object},
    target::Target,
    terminal,
};

/// Each further patch follows another's edit of the spec, so a few are plenty.
const MOST_PATCHES: usize = 8;

pub(super) async fn run(
    connection: &Connection,
    verb: &Verb,
    target: &Target,
    output: Option<Format>,
) -> Result<(), Error> {
    if !verb.kinds().contains(&target.kind) {
        return Err(refused(verb, target, Refusal::WrongKind(verb.kinds())));
    }
    let (object, words) = apply(&Cluster::connect(connection).await?, verb, target).await?;
    match output {
        Some(Format::Json) => terminal::print_json(&object.json),
        None => terminal::print(&format!("{target} {}\n", terminal::inert(&words))),
    }
}

async fn apply(cluster: &Cluster, verb: &Verb, target: &Target) -> Result<(Object, String), Error> {
    let mut object = cluster.get(target).await?;
    for _ in 0..MOST_PATCHES {
        let (patch, words) = match verb
            .edit(&object)
            .map_err(|refusal| refused(verb, target, refusal))?
        {
            Edit::Unneeded(why) => return Ok((object, format!("unchanged: {why}"))),
            Edit::Withdraw(patch) => (patch, None),
            Edit::Request(patch, words) => (patch, Some(words)),
        };
        object = match (cluster.patch(target, patch).await, words) {
            (Ok(patched), Some(words)) => return Ok((patched, words)),
            (Ok(patched), None) => patched,
            // A failed guard and an invalid change get the same code, so only the object can tell.
            (Err(error), _) if matches!(error.code(), Some(409 | 422)) => {
                let latest = cluster.get(target).await?;
                if latest.uid() != object.uid() {
                    return Err(refused(verb, target, Refusal::Replaced));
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
    Err(refused(verb, target, Refusal::Contended))
}

fn refused(verb: &Verb, target: &Target, source: Refusal) -> Error {
    Error::Refused {
        verb: verb.name(),
        target: target.clone(),
        source,
    }
}
