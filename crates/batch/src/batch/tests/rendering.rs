//! Tests of the content of Jobs, and of the objects that they need, such as Secrets. A *component* is a job
//! definition in a RadixDeployment of the Radix application platform.

use super::*;
use crate::radix::resources::{CONFIG_MAP, DEPLOYMENT, PVC, REGISTRATION, SECRET_PROVIDER_CLASS};

#[test]
fn a_templates_first_container_takes_the_overrides_and_nothing_else_is_added() {
    let job = Scenario::inline(json!([{
        "name": "x", "imageTagName": "2", "args": [], "variables": {"B": "2", "A": "1"}, "runAsUser": 7,
        "timeLimitSeconds": 9, "resources": {"limits": {"cpu": "1", "memory": ""}},
        "payloadSecretRef": {"name": "s", "key": "k"},
        "failurePolicy": {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [9, 3]}}]},
    }]))
    .with_input(Kind::SECRET, "s", json!({}), json!({"data": {"k": ""}}))
    .first_write_body();
    let variable = |name, value| json!({"name": name, "value": value});
    assert_eq!(
        job["spec"]["template"]["spec"],
        json!({
            "restartPolicy": "Never",
            "activeDeadlineSeconds": 9,
            "volumes": [{"name": "job-payload", "secret": {"secretName": "s", "items": [{"key": "k", "path": "payload"}]}}],
            "containers": [{
                "name": "c", "image": "app:2", "args": [], "securityContext": {"runAsUser": 7},
                "env": [variable("RADIX_JOB_NAME", "b-x"), variable("A", "1"), variable("B", "2")],
                "resources": {"limits": {"cpu": "1"}, "requests": {}},
                "volumeMounts": [{"name": "job-payload", "mountPath": "/mnt/payload", "readOnly": true}],
            }, {"name": "side"}],
        })
    );
    assert_eq!(
        job["metadata"]["labels"],
        json!({"radix-batch-name": "b", "radix-batch-job-name": "x"})
    );
    assert_eq!(job["spec"]["backoffLimit"], 0);
    assert_eq!(
        job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"],
        json!([3, 9])
    );
}

#[test]
fn a_component_gives_radixs_labels_environment_and_security() {
    let component = json!({
        "name": "compute", "image": "app", "backoffLimit": 2, "timeLimitSeconds": 60,
        "environmentVariables": {"Z": "old", "RADIX_APP": "forged"}, "ports": [{"name": "http", "port": 8080}],
    });
    let mut scenario = Scenario::referring(
        json!([{"name": "x", "variables": {"Z": "new"}}]),
        Some(component),
    );
    scenario
        .services
        .push(json!({"metadata": {"name": "b-x", "labels": {JOB_LABEL: "x"}}}));
    let job = scenario.first_write_body();
    let pod = &job["spec"]["template"];
    let container = &pod["spec"]["containers"][0];
    let env = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|v| format!("{}={}", v["name"], v["value"]));
    assert_eq!(
        env.collect::<Vec<_>>().join(" ").replace('"', ""),
        "RADIX_APP=app RADIX_COMPONENT=compute RADIX_ENVIRONMENT=dev RADIX_PORTS=(8080) \
         RADIX_PORT_NAMES=(http) Z=new RADIX_JOB_NAME=b-x"
    );
    assert_eq!(pod["metadata"]["labels"]["radix-component"], "Compute");
    assert_eq!(
        pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"],
        "false"
    );
    assert_eq!(container["securityContext"]["runAsNonRoot"], true);
    assert_eq!(job["spec"]["backoffLimit"], 2);
}

impl Scenario {
    fn with_input(mut self, kind: Kind, name: &str, labels: Value, mut object: Value) -> Self {
        object["metadata"] = json!({"name": name, "labels": labels});
        self.inputs.push((kind, object));
        self
    }

    fn of_component(mut component: Value, mut job: Value) -> Self {
        (component["name"], job["name"]) = (json!("compute"), json!("x"));
        Self::referring(json!([job]), Some(component))
    }

    fn pod(&self) -> Value {
        self.first_write_body()["spec"]["template"].clone()
    }

    /// How many writes are planned given the earlier `reads`, and how many queries are sent now.
    fn writes_and_new_reads(&self, reads: Reads) -> (usize, usize) {
        let plan = self.plan_with(reads);
        let new_reads = plan
            .tasks::<Reader>()
            .iter()
            .filter(|(_, request)| request.time == self.now());
        (plan.writes().count(), new_reads.count())
    }

    /// Asserts that the only job waits and nothing is written, and returns the job's reason.
    fn waiting_reason(&self) -> String {
        assert_eq!(
            (self.writes(), self.phases()),
            (vec![], vec![JobPhase::Waiting])
        );
        assert!(self.plan().deadline().is_some() && self.status().reconcile_status == "Failed");
        self.entry().reason
    }
}

#[test]
fn the_platform_adds_its_variables_secrets_identity_and_limits() {
    let component = json!({
        "environmentVariables": {"EDITED": "old", "KEPT": "1", "TOKEN": "plain"}, "secrets": ["TOKEN", "OWN"], "identity": {"azure": {}},
        "resources": {"requests": {"memory": "1Gi"}}, "timeLimitSeconds": 100,
    });
    let labels = |alias| json!({"radix-component": "compute", "radix-app-external-alias": alias});
    let mut scenario = Scenario::of_component(component, json!({"variables": {"OWN": "literal"}}))
        .with_input(
            CONFIG_MAP,
            "env-vars-compute",
            json!({}),
            json!({"data": {"EDITED": "", "RADIX_X": "", "RADIXOPERATOR_X": ""}}),
        )
        .with_input(
            REGISTRATION,
            "app",
            json!({}),
            json!({"spec": {"appID": "01ID"}}),
        )
        .with_input(Kind::SECRET, "compute-tlscert1", labels("true"), json!({}))
        .with_input(Kind::SECRET, "compute-too-long", labels("false"), json!({}));
    assert_eq!(scenario.waiting_reason(), "SecretNotFound");
    scenario = scenario.with_input(Kind::SECRET, "compute-abcdefgh", labels("false"), json!({}));
    assert_eq!(
        scenario
            .clone()
            .with_input(Kind::SECRET, "compute-12345678", labels("false"), json!({}))
            .waiting_reason(),
        "SecretNotFound"
    );

    scenario.flags = vec![
        "--dns-zone=z",
        "--pull-secret=pull",
        "--default-memory-limit=500M",
        "--safe-to-restart-threshold=100",
    ];
    let pod = scenario.pod();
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
    let mut scenario = Scenario::of_component(
        json!({"volumeMounts": mounts, "secretRefs": {"azureKeyVaults": [vault]}}),
        json!({}),
    );
    assert_eq!(scenario.waiting_reason(), "ClaimNotFound");
    for pvc in ["in-use", "other"] {
        scenario = scenario.with_input(
            PVC,
            pvc,
            json!({"radix-component": "compute", "radix-volume-mount-name": "blob"}),
            json!({}),
        );
    }
    let auxiliary = json!({"spec": {"template": {"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "in-use"}}]}}}});
    let class = json!({"spec": {"provider": "azure", "secretObjects": [{"secretName": "o", "type": "Opaque"}, {"secretName": "t", "type": "kubernetes.io/tls"}]}});
    let labels = |deployment| json!({"radix-component": "compute", "radix-deployment": deployment, "radix-secret-ref-name": "vault"});
    scenario = scenario
        .with_input(DEPLOYMENT, "compute-aux", json!({}), auxiliary)
        .with_input(SECRET_PROVIDER_CLASS, "old", labels("older"), class.clone());
    assert_eq!(scenario.waiting_reason(), "SecretProviderClassNotFound");

    let pod = scenario
        .with_input(SECRET_PROVIDER_CLASS, "class", labels("d"), class)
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
    let scenario = Scenario::of_component(json!({"payload": {"path": "/in"}}), job.clone());
    let labels = json!({"radix-job-type": "job-scheduler", "radix-component": "compute", "radix-batch-name": "any"});
    let with = |scenario: &Scenario, labels: &Value, key: &str| {
        scenario.clone().with_input(
            Kind::SECRET,
            "s",
            labels.clone(),
            json!({"data": {key: "c2VjcmV0"}}),
        )
    };
    assert_eq!(
        [
            scenario.waiting_reason(),
            with(&scenario, &labels, "other").waiting_reason()
        ],
        ["PayloadNotFound"; 2]
    );
    for label in labels.as_object().unwrap().keys() {
        let mut fewer = labels.clone();
        fewer.as_object_mut().unwrap().remove(label);
        assert_eq!(
            [
                with(&scenario, &fewer, "k").waiting_reason(),
                with(&scenario, &fewer, "other").waiting_reason()
            ],
            ["InvalidPayload"; 2]
        );
    }
    let good = with(&scenario, &labels, "k");
    assert_eq!(
        good.pod()["spec"]["containers"][0]["volumeMounts"][0]["mountPath"],
        "/in"
    );
    let responses: Vec<_> = good.reads().into_values().map(|read| read.output).collect();
    assert!(!responses.is_empty() && !format!("{responses:?}").contains("c2VjcmV0"));
    assert_eq!(
        Scenario::of_component(json!({}), job).waiting_reason(),
        "PayloadNotFound"
    );
    assert_eq!(
        Scenario::of_component(json!({}), json!({"payload": ""})).phases(),
        [JobPhase::Failed]
    );
}

#[test]
fn a_job_that_waits_holds_no_slot_and_a_stale_response_starts_none() {
    let payload =
        |name, secret| json!({"name": name, "payloadSecretRef": {"name": secret, "key": "k"}});
    let scenario = Scenario::inline(json!([
        payload("x", "missing"),
        payload("y", "s"),
        payload("z", "unread")
    ]))
    .set("maxParallel", json!(1))
    .with_input(Kind::SECRET, "s", json!({}), json!({"data": {"k": ""}}));
    let reads = scenario.reads();
    assert_eq!(
        (scenario.writes(), reads.len()),
        (vec!["create Job b-y".into()], 2)
    );
    assert_eq!(scenario.stored().at(10).writes_and_new_reads(reads), (0, 2));
}

#[test]
fn a_stale_response_does_not_make_a_queued_job_lose_its_turn() {
    let jobs = json!([{"name": "x", "payloadSecretRef": {"name": "late", "key": "k"}}, {"name": "y"}, {"name": "z"}]);
    let scenario = Scenario::inline(jobs).set("maxParallel", json!(1));
    let reads = scenario.reads();
    let queued = scenario.with_job("y", json!({"active": 1})).stored();
    assert_eq!(queued.entry().reason, "Queued");

    let its_turn = queued.with_job("y", ended("Complete"));
    assert_eq!(its_turn.clone().at(10).writes_and_new_reads(reads), (0, 1));
    assert_eq!(
        its_turn.writes(),
        ["create Job b-z"],
        "job z must get the slot once a fresh read shows that x's Secret is still missing"
    );
}

#[test]
fn the_first_placement_that_matches_applies() {
    let placed = |scenario: Scenario| {
        let spec = &scenario.pod()["spec"];
        let terms = spec.pointer("/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchExpressions");
        let rules = terms
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .map(|rule| format!("{} {} {}", rule["key"], rule["operator"], rule["values"]));
        format!(
            "{}; {}",
            rules.collect::<Vec<_>>().join(", "),
            spec["tolerations"][0]["key"]
        )
        .replace('"', "")
    };
    let job = |job| Scenario::of_component(json!({"runtime": {"architecture": "arm64"}}), job);
    let gpu = |gpu, count| json!({"node": {"gpu": gpu, "gpuCount": count}});
    let in_radix = |scenario| Scenario {
        flags: vec!["--platform=radix"],
        ..scenario
    };
    let cases = [
        (
            job(json!({"runtime": {"nodeType": "big"}, "node": {"gpu": "a"}})),
            "radix-nodetype In [big]; radix-nodetype",
        ),
        (
            job(gpu(" V100,,-P100 ", "2")),
            "radix-node-gpu-count Gt [1], radix-node-gpu In [v100], radix-node-gpu NotIn [p100]; radix-node-gpu-count",
        ),
        (job(gpu("a", "0")), "kubernetes.io/arch In [arm64]; null"),
        (job(json!({"runtime": {}})), "; null"),
        (
            in_radix(job(json!({"runtime": {"nodeType": ""}}))),
            "nodepooltasks Exists [], kubernetes.io/os In [linux], kubernetes.io/arch In [amd64]; nodepooltasks",
        ),
    ];
    for (scenario, expected) in cases {
        assert_eq!(placed(scenario), expected);
    }
    let own = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "own"}]}]}}});
    let template = Scenario::inline(json!([{"name": "x", "runtime": {"architecture": "amd64"}}]))
        .set("template/spec/affinity", own);
    assert_eq!(
        placed(template.clone()),
        "own null null, kubernetes.io/arch In [amd64]; null"
    );
    assert_eq!(
        (
            in_radix(template.clone()).writes(),
            &*in_radix(template).status().condition.reason
        ),
        (vec![], "TemplatesNotAllowed")
    );
}

#[test]
fn the_app_id_is_labelled_as_radix_selects_it() {
    for (id, label) in [
        ("01hzx5", json!("01HZX5")),
        ("000000", Value::Null),
        ("", Value::Null),
    ] {
        let job = Scenario::of_component(json!({}), json!({}))
            .with_input(
                REGISTRATION,
                "app",
                json!({}),
                json!({"spec": {"appID": id}}),
            )
            .first_write_body();
        assert_eq!(
            job["spec"]["template"]["metadata"]["labels"]["radix-app-id"], label,
            "{id}"
        );
    }
}
