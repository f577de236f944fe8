//! Tests of the image committer against real pods, containerd and registries.
//!
//! The committer is the program that takes a snapshot of a pod. It freezes (suspends) the pod's
//! containers, pushes their files as images, and thaws (resumes) them.

pub mod harness;
pub mod mock;

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::Result;
use drover_cluster::{NODE_IP, images};
use drover_e2e::{
    Json, TIMEOUT, TestEnv, cases,
    fixtures::*,
    kinds::POD,
    poll,
    registry::{PASSWORD, Registry},
};
use harness::*;
use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

cases! {
    LocalKubelet: [
        streams_a_gibibyte_in_little_memory,
        the_images_of_two_containers_have_their_changed_files,
        a_commit_succeeds_after_the_node_has_discarded_the_base_layers,
        a_registry_error_is_reported_before_the_freeze,
        a_private_ca_is_trusted_only_if_it_is_configured,
        thaws_and_cleans_up_on_sigterm,
        touches_only_the_pod_with_the_given_uid,
    ],
}

const INSECURE: (&str, &str) = ("SNAPSHOT_REGISTRY_INSECURE", "true");

const CHANGE_FILES: &str = "echo new >/written; chown 12:34 /written; chmod 4750 /written; ln /written /link
    echo more >>/etc/changed; rm /etc/deleted; rm -r /opt/replaced; mkdir /opt/replaced; touch /opt/replaced/new";
const INSPECT_FILES: &str = "stat -c '%u:%g %a %h' /written; cat /link /etc/changed; ls /opt/replaced; test -e /etc/deleted || echo gone";
const EXPECTED_FILES: &str = "12:34 4750 2\nnew\nbase\nmore\nnew\ngone\n";

/// Commits the container `c` of `pod` to a repository of the test's own at `host`.
fn start_commit(env: &TestEnv, pod: &str, host: &str, repository: &str) -> Result<CommitterRun> {
    let target = format!("c:{host}:5000/{}-{repository}:snap", env.namespace);
    CommitterRun::start(env, &[pod, "NS", &target], &[INSECURE], &[])
}

fn layers(manifest: &Value) -> Vec<&str> {
    manifest
        .list("/layers")
        .iter()
        .map(|layer| layer.text("/digest"))
        .collect()
}

/// Pushes an OCI index of two platforms. Returns the image's name, and the digest of the manifest
/// for the platform that is not the node's.
pub async fn multi_platform_image(env: &TestEnv) -> Result<(String, String)> {
    let path = |tag| format!("library/{}/manifests/{tag}", env.namespace);
    let native = std::env::consts::ARCH
        .replace("x86_64", "amd64")
        .replace("aarch64", "arm64");
    let mut entries = Vec::new();
    for (tag, architecture) in [("foreign", "mips"), ("native", &native)] {
        push_unique_image(env, tag).await?;
        let (_, docker) = registry_request(env, Method::GET, &path(tag), &Value::Null).await?;
        let oci = docker
            .replace(DOCKER_MANIFEST, OCI_MANIFEST)
            .replace("docker.container.image.v1", "oci.image.config.v1")
            .replace("docker.image.rootfs.diff.tar", "oci.image.layer.v1.tar")
            .replace("tar.gzip", "tar+gzip");
        let oci: Value = serde_json::from_str(&oci)?;
        let (digest, _) = registry_request(env, Method::PUT, &path(tag), &oci).await?;
        let platform = json!({"os": "linux", "architecture": architecture});
        let size = oci.to_string().len();
        entries
            .push(json!({"mediaType": OCI_MANIFEST, "digest": digest, "size": size, "platform": platform}));
    }
    let index = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": entries});
    registry_request(env, Method::PUT, &path("multi"), &index).await?;
    Ok((
        format!("{}:multi", env.namespace),
        index.text("/manifests/0/digest").to_owned(),
    ))
}

async fn the_images_of_two_containers_have_their_changed_files(env: TestEnv) -> Result<()> {
    let plain = push_unique_image(&env, "plain").await?;
    let (multi, foreign) = multi_platform_image(&env).await?;
    // The container fails once, which leaves an exited container with the same labels in
    // containerd.
    let mut main = container(
        "main",
        &plain,
        &format!("mkdir /state/started && exit 1; {IDLE_SCRIPT}"),
    );
    main["volumeMounts"] = json!([{"name": "state", "mountPath": "/state"}]);
    let mut pod = idle_pod();
    pod["spec"]["volumes"] = json!([{"name": "state", "emptyDir": {}}]);
    pod["spec"]["containers"] = json!([main, container("side-car", &multi, IDLE_SCRIPT)]);
    env.api(POD).create("p", pod.clone()).await?;
    let has_restarted =
        |pod: &Value| pod.is("Ready") && pod.at("/status/containerStatuses/0/restartCount") == 1;
    let running = env
        .api(POD)
        .until("p", "has restarted", has_restarted)
        .await?;
    let sources = [0, 1].map(|index| Container::of(&env, &running, index));
    for source in &sources {
        source.sh(CHANGE_FILES).await?;
    }
    let [plain, multi] = [plain, multi].map(|name| format!("docker.io/library/{name}"));
    ctr(&env, &["images", "tag", "--force", &multi, &plain]).await?;
    ctr(&env, &["images", "remove", &multi]).await?;

    let targets = ["main", "side-car"]
        .map(|name| format!("{name}:{NODE_IP}:5000/{}-{name}:snap", env.namespace));
    let variables = [INSECURE, ("SOURCE_POD_UID", running.uid())];
    let outcome = CommitterRun::start(
        &env,
        &["p", "NS", &targets[0], &targets[1]],
        &variables,
        &[],
    )?
    .wait()
    .await?;
    let images = outcome.images();
    let digest = images[1].split_once('@').unwrap().1;
    assert!(
        outcome
            .log
            .contains(&format!("\nSNAPSHOT_DIGEST_SIDE_CAR={digest}\n")),
        "{outcome:#?}"
    );
    let blobs = ctr(&env, &["content", "list", "--quiet"]).await?;
    assert!(
        !blobs.contains(&foreign),
        "expected the node to lack the other platform's manifest"
    );
    for (index, source) in sources.iter().enumerate() {
        assert_eq!(
            (
                &*source.state().await?,
                source.count_snapshot_views().await?
            ),
            ("RUNNING", 0)
        );
        let manifest = fetch_manifest(&env, &images[index]).await?;
        assert!(
            !blobs.contains(layers(&manifest)[1]),
            "expected the node to discard the new layer"
        );
        pod["spec"]["containers"][index] =
            container(["main", "side-car"][index], &images[index], IDLE_SCRIPT);
    }

    env.api(POD).create("resumed", pod).await?;
    let resumed = env.api(POD).until_is("resumed", "Ready").await?;
    for (index, tag) in ["plain", "native"].into_iter().enumerate() {
        let container = Container::of(&env, &resumed, index);
        assert_eq!(container.sh(INSPECT_FILES).await?, EXPECTED_FILES);
        assert!(container.sh("cat /etc/version").await?.ends_with(tag));
    }
    Ok(())
}

async fn a_commit_succeeds_after_the_node_has_discarded_the_base_layers(
    env: TestEnv,
) -> Result<()> {
    Container::start(&env, "first", &push_unique_image(&env, "base").await?)
        .await?
        .sh(CHANGE_FILES)
        .await?;
    let snapshot = start_commit(&env, "first", NODE_IP, "a")?
        .wait()
        .await?
        .images()
        .remove(0);
    Container::start(&env, "second", &snapshot)
        .await?
        .sh("echo again >/again")
        .await?;
    let base = fetch_manifest(&env, &snapshot).await?;
    ctr(&env, &[&["content", "remove"], &layers(&base)[..]].concat()).await?;

    // The first repository has the layers, and the second can mount them. The third appears to be
    // on another host.
    let mut image = String::new();
    for (host, repository, rebuilt) in [(NODE_IP, "a", 0), (NODE_IP, "b", 0), ("localhost", "c", 2)]
    {
        let outcome = start_commit(&env, "second", host, repository)?
            .wait()
            .await?;
        image = outcome.images().remove(0);
        assert_eq!(
            outcome.log.matches("Rebuilding").count(),
            rebuilt,
            "{outcome:#?}"
        );
        assert_eq!(layers(&fetch_manifest(&env, &image).await?).len(), 3);
    }
    let third = Container::start(&env, "third", &image).await?;
    assert_eq!(
        third.sh(&format!("{INSPECT_FILES}; cat /again")).await?,
        format!("{EXPECTED_FILES}again\n")
    );
    Ok(())
}

async fn streams_a_gibibyte_in_little_memory(env: TestEnv) -> Result<()> {
    Container::start(&env, "p", images::NEW)
        .await?
        .sh("dd if=/dev/urandom of=/noise bs=1M count=1024")
        .await?;
    let (began, run) = (Instant::now(), start_commit(&env, "p", NODE_IP, "big")?);
    let status = format!("/proc/{}/status", run.process.id().unwrap());
    // The kernel reports the peak memory only until the process ends. On a busy machine the commit
    // takes longer than the timeout of `poll`.
    let (mut peak_kib, mut ticks) = (0, tokio::time::interval(Duration::from_millis(25)));
    while let Some(line) = fs::read_to_string(&status)?
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
    {
        peak_kib = line.trim_end_matches("kB").trim().parse()?;
        assert!(began.elapsed() < 3 * TIMEOUT, "the committer hangs");
        ticks.tick().await;
    }
    let outcome = run.wait().await?;
    let manifest = fetch_manifest(&env, &outcome.images()[0]).await?;
    eprintln!(
        "The committer took {:.0?} for 1 GiB, with a peak of {peak_kib} KiB",
        began.elapsed()
    );
    assert!(
        manifest.at("/layers/1/size").as_u64() > Some(1 << 30),
        "{manifest}"
    );
    assert!((1..100 << 10).contains(&peak_kib), "{peak_kib} KiB");
    Ok(())
}

async fn a_registry_error_is_reported_before_the_freeze(env: TestEnv) -> Result<()> {
    Container::start(&env, "p", images::NEW).await?;
    let mut registry = Registry::start(&env).await?;
    let (address, right) = (registry.address(), registry.pull_secret());
    let wrong = right.replace(PASSWORD, "hunter2");
    let target = format!("c:{address}/{}:snap", env.namespace);
    let start_with_secret = |variables: &[_], secret: Option<&str>| {
        CommitterRun::start(
            &env,
            &["p", "NS", &target],
            variables,
            secret.map(|it| ("config.json", it)).as_slice(),
        )
    };
    let cannot_push = |cause| format!("container \"c\": cannot push to {address}: {cause}");
    let required = ("SNAPSHOT_REGISTRY_AUTH", "required");

    for (variables, secret, expected) in [
        (
            &[][..],
            Some(&*right),
            cannot_push("the registry does not speak TLS"),
        ),
        (
            &[INSECURE],
            Some(&wrong),
            cannot_push("the registry refused the credentials"),
        ),
        (
            &[INSECURE],
            None,
            cannot_push("the registry wants credentials"),
        ),
        (
            &[INSECURE, required],
            None,
            "the push Secret is missing or lacks the key .dockerconfigjson".into(),
        ),
    ] {
        let outcome = start_with_secret(variables, secret)?.wait().await?;
        assert!(
            outcome.early_failure().starts_with(&expected),
            "{outcome:#?}"
        );
        assert!(
            !outcome.log.contains(PASSWORD) && !outcome.log.contains("hunter2"),
            "{outcome:#?}"
        );
    }

    registry.stop().await?;
    let outcome = start_with_secret(&[INSECURE], Some(&right))?.wait().await?;
    assert_eq!(outcome.early_failure(), cannot_push("connection refused"));

    let run = start_with_secret(&[INSECURE, required], Some(&right))?;
    poll("a failed attempt", || async {
        Ok(run.log()?.contains("Trying again").then_some(()))
    })
    .await?;
    registry.start_again().await?;
    let outcome = run.wait().await?;
    assert!(
        outcome.log.contains("is frozen") && !outcome.log.contains(PASSWORD),
        "{outcome:#?}"
    );
    fetch_manifest(&env, &outcome.images()[0]).await.map(drop)
}

async fn a_private_ca_is_trusted_only_if_it_is_configured(env: TestEnv) -> Result<()> {
    Container::start(&env, "p", images::NEW).await?;
    let (registry, authority) = Registry::start_with_tls(&env).await?;
    let args = [
        "p",
        "NS",
        &format!("c:{}/{}:snap", registry.address(), env.namespace),
    ];
    let files = [
        ("config.json", &*registry.pull_secret()),
        ("ca.crt", &authority),
    ];

    let untrusted = CommitterRun::start(&env, &args, &[], &files[..1])?
        .wait()
        .await?;
    assert!(
        untrusted
            .early_failure()
            .contains("invalid peer certificate"),
        "{untrusted:#?}"
    );
    for (variables, files) in [(&[][..], &files[..]), (&[INSECURE], &files[..1])] {
        fetch_manifest(
            &env,
            &CommitterRun::start(&env, &args, variables, files)?
                .wait()
                .await?
                .images()[0],
        )
        .await?;
    }
    Ok(())
}

async fn thaws_and_cleans_up_on_sigterm(env: TestEnv) -> Result<()> {
    let container = Container::start(&env, "p", &push_unique_image(&env, "base").await?).await?;
    // The sparse file takes minutes to compress, and no disk space.
    container.sh("cd /tmp; truncate -s 32M $(seq 2000)").await?;
    let run = start_commit(&env, "p", NODE_IP, "a")?;
    poll("the container to be frozen", || async {
        Ok((container.state().await? == "PAUSED").then_some(()))
    })
    .await?;
    assert_eq!(container.count_snapshot_views().await?, 1);

    let signalled = Instant::now();
    kill_process(
        Pid::from_raw(run.process.id().unwrap().try_into()?).unwrap(),
        Signal::TERM,
    )?;
    let outcome = run.wait().await?;
    assert!(signalled.elapsed() < Duration::from_secs(10));
    assert_eq!(
        (outcome.code, &*outcome.message),
        (Some(143), "stopped by a signal")
    );
    assert_eq!(container.state().await?, "RUNNING");
    poll("containerd's snapshot view to be removed", || async {
        Ok((container.count_snapshot_views().await? == 0).then_some(()))
    })
    .await
}

async fn touches_only_the_pod_with_the_given_uid(env: TestEnv) -> Result<()> {
    let container = Container::start(&env, "unpause", images::NEW).await?;
    let pod = env.api(POD).get("unpause").await?;
    let run = async |args: &[&str], uid| {
        CommitterRun::start(&env, args, &[INSECURE, ("SOURCE_POD_UID", uid)], &[])?
            .wait()
            .await
    };
    let commit = [
        "unpause",
        "NS",
        &format!("c:{NODE_IP}:5000/{}:snap", env.namespace),
    ];
    let unpause = ["unpause", "unpause", "NS", "c", "absent"];

    container.freeze().await?;
    assert_eq!(
        run(&commit, "other").await?.early_failure(),
        format!(
            "container \"c\": it is not running in pod {}/unpause with UID other on this node",
            env.namespace
        )
    );
    for (uid, state) in [
        ("other", "PAUSED"),
        (pod.uid(), "RUNNING"),
        (pod.uid(), "RUNNING"),
    ] {
        assert_eq!(
            (run(&unpause, uid).await?.code, &*container.state().await?),
            (Some(0), state)
        );
    }

    // A committer that is killed leaves the container frozen.
    container.freeze().await?;
    assert_eq!(run(&commit, pod.uid()).await?.images().len(), 1);
    assert_eq!(container.state().await?, "RUNNING");
    Ok(())
}
