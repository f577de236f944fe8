//! The lease that owns every view and layer of a commit, so that they go with it.

use std::time::Duration;

use tonic::Code;

use super::{Containerd, Error, Method, unique_name, unless, wire};

const CREATE: Method = Method(
    "/containerd.services.leases.v1.Leases/Create",
    "create a lease",
);
const DELETE: Method = Method(
    "/containerd.services.leases.v1.Leases/Delete",
    "delete a lease",
);
const ADD: Method = Method(
    "/containerd.services.leases.v1.Leases/AddResource",
    "add to a lease",
);

/// Longer than any commit. It only matters after a SIGKILL.
const LIFETIME: Duration = Duration::from_hours(6);

impl Containerd {
    /// The name comes before the lease, so that one whose creation was interrupted can be released.
    pub(crate) fn with_new_lease(&self) -> Self {
        Self {
            lease: unique_name(),
            ..self.clone()
        }
    }

    pub(crate) async fn take_lease(&self) -> Result<(), Error> {
        let expiry = format!("{:.0}", jiff::Timestamp::now() + LIFETIME);
        let labels = [("containerd.io/gc.expire".to_owned(), expiry)].into();
        let request = wire::CreateLeaseRequest {
            id: self.lease.clone(),
            labels,
        };
        unless::<()>(Code::AlreadyExists, self.call(CREATE, request).await).map(drop)
    }

    /// Returns once containerd has collected what only the lease held.
    pub(crate) async fn release_lease(&self) -> Result<(), Error> {
        let request = wire::DeleteLeaseRequest {
            id: self.lease.clone(),
            sync: true,
        };
        unless::<()>(Code::NotFound, self.call(DELETE, request).await).map(drop)
    }

    /// Keeps a blob from being collected, and says whether the node has it.
    pub(crate) async fn hold(&self, digest: &str) -> Result<bool, Error> {
        let resource = Some(wire::Resource {
            id: digest.to_owned(),
            kind: "content".to_owned(),
        });
        let () = self
            .call(
                ADD,
                wire::AddResourceRequest {
                    id: self.lease.clone(),
                    resource,
                },
            )
            .await?;
        Ok(self.labels(digest).await?.is_some())
    }
}
