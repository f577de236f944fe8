//! The containerd lease that owns the temporary resources which are created while a container is
//! saved as an image. containerd keeps those resources until the lease is deleted or expires. The
//! lease is unrelated to a Kubernetes Lease.

use std::time::Duration;

use tonic::Code;

use super::{Containerd, Error, Method, ignore_code, proto, unique_name};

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

/// The lease's lifetime, which is longer than saving any pod takes. The lease expires only if the
/// process is killed before it can delete the lease.
const LIFETIME: Duration = Duration::from_hours(6);

impl Containerd {
    /// Returns a client with a new lease ID. The ID is chosen before the lease is created, so that
    /// the lease can be deleted even if its creation was interrupted.
    pub(crate) fn with_new_lease(&self) -> Self {
        Self {
            lease: unique_name(),
            ..self.clone()
        }
    }

    pub(crate) async fn create_lease(&self) -> Result<(), Error> {
        let expiry = format!("{:.0}", jiff::Timestamp::now() + LIFETIME);
        let labels = [("containerd.io/gc.expire".to_owned(), expiry)].into();
        let request = proto::CreateLeaseRequest {
            id: self.lease.clone(),
            labels,
        };
        ignore_code::<()>(Code::AlreadyExists, self.call(CREATE, request).await).map(drop)
    }

    /// Deletes the lease, and waits until containerd has garbage-collected the resources that only
    /// the lease referenced.
    pub(crate) async fn delete_lease(&self) -> Result<(), Error> {
        let request = proto::DeleteLeaseRequest {
            id: self.lease.clone(),
            sync: true,
        };
        ignore_code::<()>(Code::NotFound, self.call(DELETE, request).await).map(drop)
    }

    /// Adds a blob to the lease, which protects it from garbage collection. Returns whether the
    /// node has the blob.
    pub(crate) async fn add_to_lease(&self, digest: &str) -> Result<bool, Error> {
        let resource = Some(proto::Resource {
            id: digest.to_owned(),
            kind: "content".to_owned(),
        });
        let () = self
            .call(
                ADD,
                proto::AddResourceRequest {
                    id: self.lease.clone(),
                    resource,
                },
            )
            .await?;
        Ok(self.blob_labels(digest).await?.is_some())
    }
}
