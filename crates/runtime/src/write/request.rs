//! Turns a [`Write`] into an HTTP request.

use kube::{
    api::{DeleteParams, Patch, PatchParams, PostParams},
    core::{Request, request::Error},
};
use serde_json::json;

use super::{FIELD_MANAGER, FieldValidation, Method, Write};
use crate::{Key, cache::Effect, json};

impl Write {
    pub(super) fn effect(&self) -> Effect<'_> {
        if self.is_dry_run {
            Effect::None
        } else if self.method == Method::Delete {
            let uid = self.body["preconditions"]["uid"]
                .as_str()
                .unwrap_or_default();
            Effect::Delete { uid }
        } else {
            Effect::Store
        }
    }

    /// The request for the object at `key`. `collection` has the URL of the object's resource.
    pub(super) fn http_request(
        &self,
        collection: Request,
        key: &Key,
    ) -> Result<http::Request<Vec<u8>>, Error> {
        let dry_run = self.is_dry_run;
        let patch = |params, patch| {
            let params = PatchParams { dry_run, ..params };
            match self.subresource {
                Some(name) => collection.patch_subresource(name, &key.name, &params, &patch),
                None => collection.patch(&key.name, &params, &patch),
            }
        };
        match self.method {
            Method::Create => {
                let body = json::as_go_prints(&self.body).into_bytes();
                let mut request = collection.create(
                    &PostParams {
                        dry_run,
                        field_manager: None,
                    },
                    body,
                )?;
                // `PostParams` cannot set `fieldValidation`. kube always puts a `?` after the path, so
                // the parameter can be appended with `&`.
                if self.field_validation != FieldValidation::Ignore {
                    let uri = format!("{}&fieldValidation=Strict", request.uri());
                    *request.uri_mut() = uri
                        .try_into()
                        .map_err(|error| Error::BuildRequest(http::Error::from(error)))?;
                }
                Ok(request)
            }
            Method::MergePatch => patch(PatchParams::default(), Patch::Merge(&self.body)),
            Method::StrategicPatch => patch(PatchParams::default(), Patch::Strategic(&self.body)),
            Method::Apply(_) => patch(
                PatchParams::apply(FIELD_MANAGER).force(),
                Patch::Apply(&self.body),
            ),
            // The options of a delete are its body.
            Method::Delete => {
                let mut options = self.body.clone();
                if dry_run {
                    options["dryRun"] = json!(["All"]);
                }
                let request = collection.delete(&key.name, &DeleteParams::default())?;
                Ok(request.map(|_| options.to_string().into_bytes()))
            }
        }
    }
}
