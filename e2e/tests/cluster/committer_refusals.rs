//! Tests of what the committer refuses, and of when it freezes and thaws, against a mock containerd
//! and a mock registry.
//!
//! The committer is the program that takes a snapshot of a pod. It freezes (suspends) the pod's
//! containers, pushes their files as images, and thaws (resumes) them.

use anyhow::Result;
use drover_e2e::{TestEnv, cases};
use serde_json::json;

use crate::committer::mock::{CREATED, Mock, PAUSED, RUNNING, STOPPED, Sidecar};

cases! {
    Local: [
        gvisor_is_refused_before_anything_is_frozen_or_uploaded,
        a_user_namespace_is_refused_before_anything_is_frozen_or_uploaded,
        only_the_container_with_the_given_id_is_saved,
        a_container_that_cannot_be_frozen_is_not_saved,
        a_container_that_ends_while_it_is_frozen_fails_the_commit,
        a_missing_repository_is_reported_before_the_freeze,
        a_public_repository_gets_no_files_unless_that_is_allowed,
        a_pause_pushes_base_layers_before_the_freeze_and_thaws_only_after_a_failure,
        a_sidecar_that_starts_before_the_freeze_is_frozen,
        a_volume_is_not_pushed_unless_all_its_writers_stayed_frozen,
        a_snapshot_with_volumes_thaws_the_sidecar_again,
        a_pause_is_refused_if_files_are_in_a_volume_of_the_image,
        a_freeze_ends_before_a_liveness_probe_could_kill_the_container,
        the_image_is_read_before_a_freeze_that_has_to_be_short,
        a_failed_commit_says_if_its_thaw_has_failed_too,
    ],
}

/// With this variable, the containers stay frozen after a successful commit, because the pod is
/// about to be deleted.
const FOR_PAUSE: (&str, &str) = ("SNAPSHOT_FOR_PAUSE", "true");

async fn assert_refused_before_the_freeze(
    env: &TestEnv,
    mock: Mock,
    variables: &[(&str, &str)],
    expected_part: &str,
) -> Result<()> {
    let (result, after) = mock.commit(env, variables).await?;
    assert!(
        result
            .as_ref()
            .is_err_and(|message| message.contains(expected_part)),
        "{result:?}"
    );
    assert_eq!(
        (after.first_call("Tasks/Pause"), after.first_call("POST")),
        (None, None)
    );
    Ok(())
}

async fn gvisor_is_refused_before_anything_is_frozen_or_uploaded(env: TestEnv) -> Result<()> {
    let by_name = Mock {
        runtime: "io.containerd.runsc.v1",
        ..Mock::default()
    };
    assert_refused_before_the_freeze(&env, by_name, &[], "gVisor").await?;
    assert_refused_before_the_freeze(
        &env,
        Mock {
            binary: "/usr/bin/runsc",
            ..Mock::default()
        },
        &[],
        "gVisor",
    )
    .await
}

async fn a_user_namespace_is_refused_before_anything_is_frozen_or_uploaded(
    env: TestEnv,
) -> Result<()> {
    let id_mapped = Mock {
        mount_option: "uidmap=0:65536:65536",
        ..Mock::default()
    };
    assert_refused_before_the_freeze(&env, id_mapped, &[], "user namespace").await?;
    let oci_spec =
        json!({"linux": {"uidMappings": [{"containerID": 0, "hostID": 65536, "size": 65536}]}});
    assert_refused_before_the_freeze(
        &env,
        Mock {
            oci_spec,
            ..Mock::default()
        },
        &[],
        "user namespace",
    )
    .await
}

async fn only_the_container_with_the_given_id_is_saved(env: TestEnv) -> Result<()> {
    let expect_container = |id| [("SOURCE_CONTAINER_IDS", id)];
    assert_refused_before_the_freeze(
        &env,
        Mock::default(),
        &expect_container("c:earlier"),
        "ended or been replaced",
    )
    .await?;
    let (result, after) = Mock::default()
        .commit(&env, &expect_container("c:one"))
        .await?;
    assert!(result.is_ok() && after.state == RUNNING, "{result:?}");
    Ok(())
}

async fn the_image_is_read_before_a_freeze_that_has_to_be_short(env: TestEnv) -> Result<()> {
    let probe = ("SOURCE_LIVENESS_SECONDS", "c:100");
    for (variables, is_preloaded) in [
        (&[][..], true),
        (&[FOR_PAUSE, probe], true),
        (&[FOR_PAUSE], false),
    ] {
        let (result, after) = Mock::default().commit(&env, variables).await?;
        assert!(result.is_ok(), "{result:?}");
        let freeze = after.first_call("Tasks/Pause").unwrap();
        let preload = after.first_call("Preload");
        assert_eq!(
            preload.is_some_and(|at| at < freeze),
            is_preloaded,
            "{variables:?}"
        );
    }
    Ok(())
}

async fn a_container_that_cannot_be_frozen_is_not_saved(env: TestEnv) -> Result<()> {
    let (result, after) = Mock {
        can_freeze: false,
        ..Mock::default()
    }
    .commit(&env, &[])
    .await?;
    assert!(
        result
            .as_ref()
            .is_err_and(|message| message.contains("cannot be frozen")),
        "{result:?}"
    );
    assert_eq!(after.first_call("Diff/Diff"), None);
    Ok(())
}

async fn a_container_that_ends_while_it_is_frozen_fails_the_commit(env: TestEnv) -> Result<()> {
    for (ends_at, variables, expected_part) in [
        ("Diff/Diff", &[][..], "while it was frozen"),
        ("Tasks/Pause", &[], "ended or been replaced"),
        ("Diff/Diff", &[FOR_PAUSE], "while it was frozen"),
    ] {
        let (result, _) = Mock {
            ends_at: Some(ends_at),
            ..Mock::default()
        }
        .commit(&env, variables)
        .await?;
        assert!(
            result
                .as_ref()
                .is_err_and(|message| message.contains(expected_part)),
            "{ends_at}: {result:?}"
        );
    }
    // The container's files have been read by the time that the manifest is pushed. A failed commit
    // would leave the sandbox with a restarted container that lacks those files.
    let (result, _) = Mock {
        ends_at: Some("PUT manifests/tag"),
        ..Mock::default()
    }
    .commit(&env, &[FOR_PAUSE])
    .await?;
    assert!(result.is_ok(), "{result:?}");
    Ok(())
}

async fn a_missing_repository_is_reported_before_the_freeze(env: TestEnv) -> Result<()> {
    let (result, after) = Mock {
        refuses: Some("POST"),
        ..Mock::default()
    }
    .commit(&env, &[])
    .await?;
    let message = result.unwrap_err();
    assert!(
        message.contains("no repository 127.0.0.1:") && message.contains("/saved/ns,"),
        "{message}"
    );
    assert_eq!(after.first_call("Tasks/Pause"), None);
    Ok(())
}

async fn a_public_repository_gets_no_files_unless_that_is_allowed(env: TestEnv) -> Result<()> {
    let public = Mock {
        is_public: true,
        ..Mock::default()
    };
    let (result, after) = public.clone().commit(&env, &[]).await?;
    assert!(
        result
            .as_ref()
            .is_err_and(|message| message.contains("anyone can pull")),
        "{result:?}"
    );
    assert_eq!(
        (after.first_call("Tasks/Pause"), after.first_call("PUT")),
        (None, None)
    );
    let (result, _) = public
        .commit(&env, &[("SNAPSHOT_REGISTRY_ALLOW_PUBLIC", "true")])
        .await?;
    assert!(result.is_ok(), "{result:?}");
    Ok(())
}

async fn a_pause_pushes_base_layers_before_the_freeze_and_thaws_only_after_a_failure(
    env: TestEnv,
) -> Result<()> {
    let (result, after) = Mock::default().commit(&env, &[FOR_PAUSE]).await?;
    assert!(
        result.is_ok() && after.first_call("Tasks/Resume").is_none(),
        "{result:?} {:?}",
        after.calls
    );
    assert!(
        after.state == PAUSED
            && after.first_call("HEAD blobs/base-layer").unwrap()
                < after.first_call("Tasks/Pause").unwrap()
    );

    let (result, after) = Mock {
        refuses: Some("PUT manifests"),
        ..Mock::default()
    }
    .commit(&env, &[FOR_PAUSE])
    .await?;
    assert!(
        result.is_err() && after.first_call("Tasks/Pause").is_some() && after.state == RUNNING,
        "{result:?}"
    );
    Ok(())
}

const WITH_VOLUME: [(&str, &str); 4] = [
    ("SNAPSHOT_VOLUMES", "work:REGISTRY/saved/ns:volume"),
    ("SOURCE_POD_UID", "u"),
    ("COMMITTER_POD_UID", "own"),
    FOR_PAUSE,
];

/// Returns a mock whose container writes to the volume `work`, and whose sidecar mounts the volume
/// with `mode`.
fn with_sidecar(mode: &str, state: Option<u8>, change: Option<(&'static str, u8)>) -> Mock {
    let source = "/k/pods/u/volumes/kubernetes.io~empty-dir/work";
    let mounting = |mode| json!({"mounts": [{"source": source, "options": [mode]}]});
    let sidecar = Some(Sidecar {
        oci_spec: mounting(mode),
        state,
        change,
    });
    Mock {
        oci_spec: mounting("rw"),
        sidecar,
        ..Mock::default()
    }
}

async fn a_sidecar_that_starts_before_the_freeze_is_frozen(env: TestEnv) -> Result<()> {
    let mock = with_sidecar("rw", None, Some(("HEAD blobs/base-layer", RUNNING)));
    let (result, after) = mock.commit(&env, &WITH_VOLUME).await?;
    assert!(result.is_ok(), "{result:?}");
    assert_eq!(after.sidecar.unwrap().state, Some(PAUSED));
    Ok(())
}

async fn a_volume_is_not_pushed_unless_all_its_writers_stayed_frozen(env: TestEnv) -> Result<()> {
    let during_the_read = |state| Some(("Diff/Diff", state));
    for (state, change) in [
        (None, during_the_read(RUNNING)),
        (None, during_the_read(STOPPED)),
        (Some(RUNNING), during_the_read(RUNNING)),
        (Some(RUNNING), during_the_read(STOPPED)),
        (Some(CREATED), during_the_read(STOPPED)),
    ] {
        let (result, after) = with_sidecar("rw", state, change)
            .commit(&env, &WITH_VOLUME)
            .await?;
        let expected_part = r#"container "side": it can write to volume "work""#;
        assert!(
            result
                .as_ref()
                .is_err_and(|it| it.starts_with(expected_part)),
            "{state:?} {change:?}: {result:?}"
        );
        assert_eq!((after.first_call("PUT"), after.state), (None, RUNNING));
    }
    for harmless in [
        with_sidecar("ro", None, during_the_read(RUNNING)),
        with_sidecar("rw", Some(STOPPED), None),
    ] {
        let (result, _) = harmless.commit(&env, &WITH_VOLUME).await?;
        assert!(result.is_ok(), "{result:?}");
    }
    Ok(())
}

async fn a_snapshot_with_volumes_thaws_the_sidecar_again(env: TestEnv) -> Result<()> {
    let frozen = with_sidecar("rw", Some(RUNNING), None);
    let (result, after) = frozen.commit(&env, &WITH_VOLUME[..3]).await?;
    assert!(result.is_ok() && after.state == RUNNING, "{result:?}");
    assert_eq!(after.sidecar.and_then(|it| it.state), Some(RUNNING));
    Ok(())
}

async fn a_pause_is_refused_if_files_are_in_a_volume_of_the_image(env: TestEnv) -> Result<()> {
    let source = "/var/lib/containerd/io.containerd.grpc.v1.cri/containers/one/volumes/0a1b";
    let oci_spec = json!({"mounts": [{"destination": "/data", "source": source}]});
    let mock = Mock {
        oci_spec,
        ..Mock::default()
    };
    assert_refused_before_the_freeze(
        &env,
        mock.clone(),
        &[FOR_PAUSE],
        "mount an emptyDir at /data",
    )
    .await?;
    let (result, _) = mock.commit(&env, &[]).await?;
    assert!(result.is_ok(), "{result:?}");
    Ok(())
}

async fn a_freeze_ends_before_a_liveness_probe_could_kill_the_container(
    env: TestEnv,
) -> Result<()> {
    let limit = |limits| ("SOURCE_LIVENESS_SECONDS", limits);
    for variables in [&[limit("c:1")][..], &[limit("c:1"), FOR_PAUSE]] {
        let (result, after) = Mock::default().commit(&env, variables).await?;
        assert!(
            result
                .as_ref()
                .is_err_and(|message| message.contains("liveness probe")),
            "{result:?}"
        );
        assert_eq!(after.first_call("Tasks/Pause"), None);
    }

    let slow = Mock {
        stalls_at: Some("PUT manifests"),
        ..Mock::default()
    };
    let (result, after) = slow.commit(&env, &[limit("c:3"), FOR_PAUSE]).await?;
    assert!(
        result
            .as_ref()
            .is_err_and(|it| it.contains("after 3 s") && it.contains("failureThreshold")),
        "{result:?}"
    );
    assert!(after.first_call("Tasks/Pause").is_some() && after.state == RUNNING);

    let (result, after) = Mock {
        state: PAUSED,
        ..Mock::default()
    }
    .commit(&env, &[limit("c:21"), FOR_PAUSE])
    .await?;
    assert!(
        result
            .as_ref()
            .is_err_and(|it| it.contains("earlier attempt"))
            && after.state == RUNNING,
        "{result:?}"
    );

    let (result, after) = Mock::default()
        .commit(&env, &[limit("c:21 unsaved:0"), FOR_PAUSE])
        .await?;
    assert!(result.is_ok() && after.state == PAUSED, "{result:?}");
    Ok(())
}

async fn a_failed_commit_says_if_its_thaw_has_failed_too(env: TestEnv) -> Result<()> {
    let mock = Mock {
        refuses: Some("PUT manifests"),
        can_thaw: false,
        ..Mock::default()
    };
    let message = mock.commit(&env, &[FOR_PAUSE]).await?.0.unwrap_err();
    assert!(
        message.contains("still frozen") && message.contains("404"),
        "{message}"
    );
    Ok(())
}
