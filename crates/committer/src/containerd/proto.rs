//! The fields of containerd's protobuf messages that this crate uses, with the tags from
//! containerd's `api/**/*.proto`.
//!
//! containerd's own bindings need protoc to build. Its API has kept every tag since 1.0, and prost
//! skips the fields that are omitted here. Messages with the same fields share a type.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

pub(super) type Labels = HashMap<String, String>;

/// A request that contains only a container ID or a digest.
#[derive(Clone, Message)]
pub(super) struct Id {
    #[prost(string, tag = "1")]
    pub id: String,
}

#[derive(Clone, Message)]
pub(super) struct ListRequest {
    #[prost(string, repeated, tag = "1")]
    pub filters: Vec<String>,
}

#[derive(Clone, Message)]
pub(super) struct ListContainersResponse {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Container>,
}

#[derive(Clone, Message)]
pub(super) struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(map = "string, string", tag = "2")]
    pub labels: Labels,
    #[prost(string, tag = "3")]
    pub image: String,
    #[prost(message, optional, tag = "4")]
    pub runtime: Option<Runtime>,
    /// The OCI runtime specification, as JSON.
    #[prost(message, optional, tag = "5")]
    pub spec: Option<Any>,
    #[prost(string, tag = "6")]
    pub snapshotter: String,
    #[prost(string, tag = "7")]
    pub snapshot_key: String,
    #[prost(map = "string, message", tag = "10")]
    pub extensions: HashMap<String, Any>,
}

#[derive(Clone, Message)]
pub(super) struct Runtime {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub options: Option<Any>,
}

#[derive(Clone, Message, PartialEq)]
pub(super) struct Any {
    #[prost(string, tag = "1")]
    pub type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, Message)]
pub(super) struct GetTaskResponse {
    #[prost(message, optional, tag = "1")]
    pub process: Option<Process>,
}

#[derive(Clone, Message)]
pub(super) struct Process {
    #[prost(int32, tag = "4")]
    pub status: i32,
}

/// A message of the Container Runtime Interface (CRI), which containerd serves on the same socket.
#[derive(Clone, Message)]
pub(super) struct CriStatusResponse {
    #[prost(message, optional, tag = "1")]
    pub status: Option<CriStatus>,
}

#[derive(Clone, Message)]
pub(super) struct CriStatus {
    #[prost(int32, tag = "3")]
    pub state: i32,
}

/// The value of [`CriStatus::state`] for a container that was created but not started.
pub(super) const CRI_CREATED: i32 = 0;

#[derive(Clone, Message)]
pub(super) struct KillRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(uint32, tag = "3")]
    pub signal: u32,
    #[prost(bool, tag = "4")]
    pub all: bool,
}

// These are the values of `Process::status`.
pub(super) const RUNNING: i32 = 2;
pub(super) const PAUSED: i32 = 4;
pub(super) const PAUSING: i32 = 5;

#[derive(Clone, Message)]
pub(super) struct ListImagesResponse {
    #[prost(message, repeated, tag = "1")]
    pub images: Vec<Image>,
}

#[derive(Clone, Message)]
pub(super) struct Image {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub target: Option<Descriptor>,
}

#[derive(Clone, Message)]
pub(super) struct Descriptor {
    #[prost(string, tag = "2")]
    pub digest: String,
    /// containerd declares this as an `int64`, which has the same encoding unless it is negative.
    #[prost(uint64, tag = "3")]
    pub size: u64,
}

#[derive(Clone, Message)]
pub(super) struct ContentInfoResponse {
    #[prost(message, optional, tag = "1")]
    pub info: Option<ContentInfo>,
}

#[derive(Clone, Message)]
pub(super) struct ContentInfo {
    #[prost(map = "string, string", tag = "5")]
    pub labels: Labels,
}

#[derive(Clone, Message)]
pub(super) struct ReadContentResponse {
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
}

/// The request of `Stat`, `Mounts` and `View`. Only `View` has a parent.
#[derive(Clone, Message)]
pub(super) struct SnapshotRequest {
    #[prost(string, tag = "1")]
    pub snapshotter: String,
    #[prost(string, tag = "2")]
    pub key: String,
    #[prost(string, tag = "3")]
    pub parent: String,
}

#[derive(Clone, Message)]
pub(super) struct StatSnapshotResponse {
    #[prost(message, optional, tag = "1")]
    pub info: Option<SnapshotInfo>,
}

#[derive(Clone, Message)]
pub(super) struct SnapshotInfo {
    #[prost(string, tag = "2")]
    pub parent: String,
}

#[derive(Clone, Message)]
pub(super) struct MountsResponse {
    #[prost(message, repeated, tag = "1")]
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Message)]
pub(super) struct Mount {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub source: String,
    #[prost(string, tag = "3")]
    pub target: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Clone, Message)]
pub(super) struct DiffRequest {
    #[prost(message, repeated, tag = "1")]
    pub left: Vec<Mount>,
    #[prost(message, repeated, tag = "2")]
    pub right: Vec<Mount>,
    #[prost(string, tag = "3")]
    pub media_type: String,
}

#[derive(Clone, Message)]
pub(super) struct DiffResponse {
    #[prost(message, optional, tag = "3")]
    pub diff: Option<Descriptor>,
}

#[derive(Clone, Message)]
pub(super) struct CreateLeaseRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(map = "string, string", tag = "3")]
    pub labels: Labels,
}

#[derive(Clone, Message)]
pub(super) struct DeleteLeaseRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
    pub sync: bool,
}

#[derive(Clone, Message)]
pub(super) struct AddResourceRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, optional, tag = "2")]
    pub resource: Option<Resource>,
}

#[derive(Clone, Message)]
pub(super) struct Resource {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub kind: String,
}
