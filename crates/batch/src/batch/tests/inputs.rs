//! Tests of *inputs*: the objects that are read before a job starts, such as Secrets.
//!
//! A *component* is a job definition in a RadixDeployment of the Radix application platform.

use super::*;
use crate::inputs::InputObject;

impl World {
    fn with_input(self, kind: &str, name: &str, labels: Value, object: Value) -> Self {
        self.create(
            kind,
            name,
            with(object, "metadata", json!({"labels": labels})),
        )
    }

    /// Settles once the inputs are due to be read again.
    fn poll(self) -> Self {
        self.wait(10).settle()
    }

    /// Asserts that after a poll the only job waits for `reason`, and nothing is written.
    #[track_caller]
    fn assert_waits(self, reason: &str) -> Self {
        let world = self.poll();
        assert_eq!(world.writes(), NONE);
        assert_eq!(state(&world.entry()), (JobPhase::Waiting, reason));
        assert_eq!(world.status().reconcile_status, "Failed");
        world
    }

    /// The pod template of the Job that exists after a poll.
    fn pod(self) -> Value {
        self.poll().job("x")["spec"]["template"].take()
    }
}

#[test]
fn the_platform_adds_its_variables_secrets_identity_and_limits() {
    let component = json!({
        "environmentVariables": {"EDITED": "old", "KEPT": "1", "TOKEN": "plain"}, "secrets": ["TOKEN", "OWN"], "identity": {"azure": {}},
        "resources": {"requests": {"memory": "1Gi"}}, "timeLimitSeconds": 100,
    });
    let labels = |alias| json!({"radix-component": "compute", "radix-app-external-alias": alias});
    let flags = [
        "--dns-zone=z",
        "--pull-secret=pull",
        "--default-memory-limit=500M",
        "--safe-to-restart-threshold=100",
    ];
    let variables = json!({"data": {"EDITED": "", "RADIX_X": "", "RADIXOPERATOR_X": ""}});
    let pod = of_component(&flags, component, json!({"variables": {"OWN": "literal"}}))
        .create("ConfigMap", "env-vars-compute", variables)
        .create(
            "RadixRegistration",
            "/app",
            json!({"spec": {"appID": "01ID"}}),
        )
        .with_input("Secret", "compute-tlscert1", labels("true"), json!({}))
        .with_input("Secret", "compute-too-long", labels("false"), json!({}))
        .assert_waits("SecretNotFound")
        .with_input("Secret", "compute-abcdefgh", labels("false"), json!({}))
        .with_input("Secret", "compute-12345678", labels("false"), json!({}))
        .assert_waits("SecretNotFound")
        .remove("Secret", "compute-12345678")
        .pod();
    let container = &pod["spec"]["containers"][0];
    let source = |variable: &Value| {
        variable["valueFrom"]
            .as_object()
            .map_or(
                &variable["value"],
                |from| &from.values().next().unwrap()["name"],
            )
            .to_string()
    };
    let env: Vec<_> = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|variable| format!("{}={}", variable["name"], source(variable)))
        .collect();
    assert_eq!(
        env.join(" ").replace('"', ""),
        "EDITED=env-vars-compute KEPT=1 OWN=literal RADIX_APP=app RADIX_COMPONENT=compute RADIX_DNS_ZONE=z RADIX_ENVIRONMENT=dev \
         TOKEN=compute-abcdefgh RADIX_JOB_NAME=b-x"
    );
    let (labels, spec) = (&pod["metadata"]["labels"], &pod["spec"]);
    assert_eq!(
        [
            &labels["radix-app-id"],
            &labels["azure.workload.identity/use"],
            &spec["serviceAccountName"]
        ],
        ["01ID", "true", "compute-sa"]
    );
    assert_eq!(
        [
            &spec["imagePullSecrets"][0]["name"],
            &container["resources"]["limits"]["memory"]
        ],
        ["pull", "1Gi"]
    );
    assert_eq!(
        pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"],
        "true"
    );
}

#[test]
fn a_job_waits_for_each_of_its_mounts() {
    let vault = json!({"name": "Vault", "items": [{"envVar": "KEY"}, {"envVar": "CERT", "k8sSecretType": "tls"}, {"name": "file"}]});
    let mounts = json!([{"name": "tmp", "path": "/t", "emptyDir": {"sizeLimit": "1M"}}, {"name": "blob", "path": "/b", "blobFuse2": {"container": "data"}}]);
    let mut world = of_component(
        &[],
        json!({"volumeMounts": mounts, "secretRefs": {"azureKeyVaults": [vault]}}),
        json!({}),
    )
    .assert_waits("ClaimNotFound");
    for pvc in ["in-use", "other"] {
        world = world.with_input(
            "PersistentVolumeClaim",
            pvc,
            json!({"radix-component": "compute", "radix-volume-mount-name": "blob"}),
            json!({}),
        );
    }
    let auxiliary = json!({"spec": {"template": {"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "in-use"}}]}}}});
    let class = json!({"spec": {"provider": "azure", "secretObjects": [{"secretName": "o", "type": "Opaque"}, {"secretName": "t", "type": "kubernetes.io/tls"}]}});
    let labels = |deployment| json!({"radix-component": "compute", "radix-deployment": deployment, "radix-secret-ref-name": "vault"});
    world = world
        .with_input("Deployment", "compute-aux", json!({}), auxiliary)
        .with_input("SecretProviderClass", "old", labels("older"), class.clone())
        .assert_waits("SecretProviderClassNotFound");

    let pod = world
        .with_input("SecretProviderClass", "class", labels("d"), class)
        .pod();
    let csi = json!({
        "driver": "secrets-store.csi.k8s.io", "readOnly": true, "volumeAttributes": {"secretProviderClass": "class"},
        "nodePublishSecretRef": {"name": "compute-vault-csiazkvcreds"},
    });
    let blob = json!({"name": "csi-blobfuse2-fuse2-compute-blob-data", "persistentVolumeClaim": {"claimName": "in-use"}});
    let volumes = json!([{"name": "radix-vm-tmp", "emptyDir": {"sizeLimit": "1M"}}, blob, {"name": "o", "csi": csi}, {"name": "t", "csi": csi}]);
    let container = &pod["spec"]["containers"][0];
    assert_eq!(pod["spec"]["volumes"], volumes);
    assert_eq!(
        container["volumeMounts"][2],
        json!({"name": "o", "mountPath": "/mnt/azure-key-vault/Vault", "readOnly": true})
    );
    assert_eq!(
        [0, 1].map(|index| &container["env"][index]["valueFrom"]["secretKeyRef"]["name"]),
        ["t", "o"]
    );
}

#[test]
fn only_a_secret_that_is_labelled_as_a_payload_is_mounted_or_has_its_keys_checked() {
    let job = json!({"payloadSecretRef": {"name": "s", "key": "k"}});
    let world = || of_component(&[], json!({"payload": {"path": "/in"}}), job.clone());
    let labels = json!({"radix-job-type": "job-scheduler", "radix-component": "compute", "radix-batch-name": "any"});
    let with_secret = |labels: &Value, key: &str| {
        world().with_input(
            "Secret",
            "s",
            labels.clone(),
            json!({"data": {key: "c2VjcmV0"}}),
        )
    };
    world().assert_waits("PayloadNotFound");
    with_secret(&labels, "other").assert_waits("PayloadNotFound");
    for label in labels.as_object().unwrap().keys() {
        let mut fewer = labels.clone();
        fewer.as_object_mut().unwrap().remove(label);
        with_secret(&fewer, "k").assert_waits("InvalidPayload");
        with_secret(&fewer, "other").assert_waits("InvalidPayload");
    }
    let pod = with_secret(&labels, "k").pod();
    assert_eq!(
        pod["spec"]["containers"][0]["volumeMounts"][0]["mountPath"],
        "/in"
    );
    of_component(&[], json!({}), job).assert_waits("PayloadNotFound");
    let inline_payload = of_component(&[], json!({}), json!({"payload": ""})).settle();
    assert_eq!(inline_payload.phases(), [JobPhase::Failed]);
}

#[test]
fn only_the_keys_of_a_secret_are_kept() {
    let secret =
        json!({"metadata": {"annotations": {"copy": "c2VjcmV0"}}, "data": {"k": "c2VjcmV0"}});
    let input: InputObject = serde_json::from_value(secret).unwrap();
    assert!(input.data.contains_key("k") && !format!("{input:?}").contains("c2VjcmV0"));
}

#[test]
fn a_job_that_waits_holds_no_slot_and_a_stale_response_starts_none() {
    let payload =
        |name, secret| json!({"name": name, "payloadSecretRef": {"name": secret, "key": "k"}});
    let world = World::inline(json!([
        payload("x", "missing"),
        payload("y", "s"),
        payload("z", "unread")
    ]))
    .set("maxParallel", json!(1))
    .create("Secret", "s", json!({"data": {"k": ""}}))
    .settle();
    assert_eq!(world.writes(), ["create Job b-y"]);
    assert_eq!(world.requested("GET secrets"), ["missing", "s"]);

    let stale = world.remove_all("Secret").remove_all("Job").poll();
    assert_eq!(stale.writes(), NONE);
    assert_eq!(stale.requested("GET secrets"), ["missing", "s", "unread"]);
}

#[test]
fn a_stale_response_does_not_make_a_queued_job_lose_its_turn() {
    let jobs = json!([{"name": "x", "payloadSecretRef": {"name": "late", "key": "k"}}, {"name": "y"}, {"name": "z"}]);
    let its_turn = || {
        let queued = World::inline(jobs.clone())
            .set("maxParallel", json!(1))
            .settle()
            .with_job("y", json!({"active": 1}))
            .settle();
        assert_eq!(queued.entry().reason, "Queued");
        queued.with_job("y", ended("Complete"))
    };
    let found = its_turn()
        .create("Secret", "late", json!({"data": {"k": ""}}))
        .poll();
    assert_eq!(found.created_jobs(), ["b-x"]);
    let missing = its_turn().poll();
    assert_eq!(missing.requested("GET secrets"), ["late"]);
    assert_eq!(
        missing.created_jobs(),
        ["b-z"],
        "job z must get the slot once a fresh read shows that x's Secret is still missing"
    );
}
