//! The reasons that all controllers share. `docs/reference/reasons.md` is generated from their doc comments.

/// The API server has refused to create an object, such as a pod. The message has its answer, and the controller
/// retries.
pub(crate) const FAILED_CREATE: &str = "FailedCreate";
/// The API server has refused to delete an object. The message has its answer, and the controller retries.
pub(crate) const FAILED_DELETE: &str = "FailedDelete";
/// A Warning event: the controller cannot read an object to learn whether an earlier write was applied.
pub(crate) const FAILED_READ: &str = "FailedRead";
/// The API server has refused to change an object. The message has its answer, and the controller retries.
pub(crate) const FAILED_UPDATE: &str = "FailedUpdate";
/// A Warning event: the API server has refused the object's status, so the status is out of date.
pub(crate) const FAILED_UPDATE_STATUS: &str = "FailedUpdateStatus";
/// The controller cannot decode the object, and leaves it and its children as they are.
pub(crate) const INVALID_OBJECT: &str = "InvalidObject";
/// The spec contradicts itself or lacks something. The message names the field.
pub const INVALID_SPEC: &str = "InvalidSpec";
/// No working pod can be made from a template. The message names the field.
pub const INVALID_TEMPLATE: &str = "InvalidTemplate";
/// The spec asks for more than the controller will take on, or an object would be too large to store.
pub const LIMIT_EXCEEDED: &str = "LimitExceeded";
/// The spec asks for a feature that needs Nodes, but the chart's value `watchNodes` is off.
pub const NODES_NOT_WATCHED: &str = "NodesNotWatched";
/// The spec asks for a part of the original's API that Drover does not implement.
pub const NOT_SUPPORTED: &str = "NotSupported";
/// The controller has met a bug of its own while reconciling the object. It retries, and serves other objects.
pub(crate) const RECONCILE_PANICKED: &str = "ReconcilePanicked";
/// A template has a field that the API server does not know. Usually the field is misspelt.
pub const UNKNOWN_FIELD: &str = "UnknownField";
