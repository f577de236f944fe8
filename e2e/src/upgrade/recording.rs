//! Records and restores the states in `e2e/fixtures/upgrade`. A recording holds the objects that
//! the last release has left in one scenario's namespace, so that the upgrade test can run without
//! building that release.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use drover_runtime::json::as_go_prints;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use kube::{Client, Config};
use serde_json::{Value, json};

use super::{Release, executors};
use crate::{Json, TestEnv, kinds::*, manifests, root};

const RECORDED: [Kind; 17] = [
    POD,
    JOB,
    SERVICE,
    PVC,
    REVISION,
    DEPLOYMENT,
    REPLICA_SET,
    SANDBOX,
    POOL,
    SNAPSHOT,
    BATCH,
    COLLASET,
    RESOURCE_CONTEXT,
    DECORATION,
    TRANSITION_RULE,
    CLAIM_SET,
    CLAIM,
];

fn file(name: &str) -> PathBuf {
    root().join("e2e/fixtures/upgrade").join(name)
}

fn state_file(env: &TestEnv) -> PathBuf {
    file(&format!("{}.json", env.namespace))
}

/// The release's CRDs.
pub(super) fn crds_file() -> PathBuf {
    file("crds.yaml")
}

/// The commit of the last release, from which the states were recorded.
pub fn last_release() -> Result<String> {
    Ok(fs::read_to_string(file("release"))
        .context("cannot read the last release's commit")?
        .trim()
        .to_owned())
}

/// Replaces all recordings with the release's CRDs and the present state of `envs`.
pub(super) async fn save(release: &Release, envs: &[TestEnv]) -> Result<()> {
    let mut crds = manifests::read(&release.crds)?;
    crds.iter_mut().for_each(remove_descriptions);
    let mut files = vec![
        (file("release"), format!("{}\n", release.commit)),
        (
            crds_file(),
            crds.iter().map(|crd| format!("---\n{crd}\n")).collect(),
        ),
    ];
    for env in envs {
        files.push((state_file(env), read_state(env).await?));
    }
    fs::remove_dir_all(file(""))?;
    fs::create_dir(file(""))?;
    Ok(files
        .into_iter()
        .try_for_each(|(path, text)| fs::write(path, text))?)
}

fn remove_descriptions(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.retain(|name, value| name != "description" || !value.is_string());
            fields.values_mut().for_each(remove_descriptions);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_descriptions),
        _ => {}
    }
}

/// Returns the recording of a namespace, as JSON with one object on each line.
async fn read_state(env: &TestEnv) -> Result<String> {
    let mut objects = Vec::new();
    for kind in RECORDED {
        for mut object in env.api(kind).all().await? {
            (object["apiVersion"], object["kind"]) = (kind.api_version.into(), kind.name.into());
            let metadata = object["metadata"]
                .as_object_mut()
                .context("an object has no metadata")?;
            metadata.retain(|field, _| field != "managedFields" && field != "resourceVersion");
            objects.push(object.to_string());
        }
    }
    let (now, files, objects) = (
        Timestamp::now(),
        executors::record(env)?,
        objects.join(",\n"),
    );
    let state =
        format!("{{\"recordedAt\":\"{now}\",\n\"files\":{files},\n\"objects\":[\n{objects}\n]}}\n");
    for path in [env.cluster.directory(), &env.binaries, root()] {
        ensure!(
            !state.contains(&*path.to_string_lossy()),
            "{} names {}",
            env.namespace,
            path.display()
        );
    }
    Ok(state)
}

/// Puts the test's recorded objects straight into etcd, and starts its executors. The API server
/// would give each object a new UID, generation and creation time, and the children's names and the
/// controllers' stored state depend on those.
pub(super) async fn restore(env: &TestEnv) -> Result<()> {
    let text = fs::read_to_string(state_file(env))
        .context("there is no recording; make it with `cargo xtask upgrade --record`")?;
    let state: Value = serde_json::from_str(&as_if_just_recorded(&text)?)?;
    let (port, _forwarder) = env.cluster.forward(env.cluster.etcd_port()?)?;
    let etcd = Client::try_from(Config::new(format!("http://127.0.0.1:{port}").parse()?))?;
    for object in state.list("/objects") {
        // If a ControllerRevision's data were serialized differently, the API server would refuse
        // each patch of the revision.
        let [key, value] =
            [etcd_key(object)?, as_go_prints(object)].map(|text| ByteString(text.into()));
        let put = json!({"key": key, "value": value}).to_string();
        etcd.request_text(http::Request::post("/v3/kv/put").body(put.into())?)
            .await?;
    }
    executors::restore(env, &state["files"]).await
}

fn etcd_key(object: &Value) -> Result<String> {
    let kind = RECORDED
        .into_iter()
        .find(|kind| object["kind"] == kind.name);
    let kind = kind.with_context(|| format!("{} is not a recorded kind", object["kind"]))?;
    let resource = match kind.resource().group {
        _ if kind == SERVICE => "services/specs".into(),
        custom if custom.contains('.') => format!("{custom}/{}", kind.plural),
        _ => kind.plural.into(),
    };
    Ok(format!(
        "/registry/{resource}/{}/{}",
        object.text("/metadata/namespace"),
        object.name()
    ))
}

/// Moves every timestamp forward by the recording's age, so that no deadline or TTL passes as the
/// recording gets older. Also moves the pods to a random loopback network, so that concurrent test
/// runs share no address.
fn as_if_just_recorded(text: &str) -> Result<String> {
    let state: Value = serde_json::from_str(text)?;
    let recorded_at: Timestamp = state.text("/recordedAt").parse()?;
    let age = Timestamp::now().duration_since(recorded_at);
    let addresses: Vec<_> = state
        .list("/objects")
        .iter()
        .map(|pod| pod.text("/status/podIP"))
        .collect();
    // The simulated node gives out addresses from 127.64.0.0 upwards.
    let network = format!("127.{}.{}", fastrand::u8(1..64), fastrand::u8(..));
    let is_recent =
        |time: &Timestamp| time.duration_since(recorded_at).abs() < SignedDuration::from_hours(24);
    let rewrite = |word: &str| {
        if let Some(index) = addresses
            .iter()
            .position(|address| !word.is_empty() && *address == word)
        {
            return Some(format!("{network}.{}", index + 1));
        }
        match word.parse::<i128>() {
            // These numbers are the timestamps in the labels that record the steps of a CollaSet
            // pod's update.
            Ok(nanoseconds) => Timestamp::from_nanosecond(nanoseconds)
                .ok()
                .filter(is_recent)
                .map(|time| (time + age).as_nanosecond().to_string()),
            Err(_) => word
                .parse::<Timestamp>()
                .ok()
                .map(|time| format!("{:.0}", time + age)),
        }
    };
    // A value can stand between the quotes of any string, including the strings of JSON inside an
    // annotation.
    let pieces = text.split_inclusive(['"', '\\']).map(|piece| {
        let word = piece.trim_end_matches(['"', '\\']);
        rewrite(word).map_or_else(|| piece.to_owned(), |new| new + &piece[word.len()..])
    });
    Ok(pieces.collect())
}
