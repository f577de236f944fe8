//! Compares Drover's implementation of the strategic merge patch with kubectl's, and its table of
//! merge keys with the API server's OpenAPI.

/// The table is private to its crate, and its `$retainKeys` entries cannot be observed from
/// outside.
#[allow(dead_code, reason = "only the Pod's entries are read")]
#[path = "../../../crates/runtime/src/strategic/table.rs"]
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
};

use anyhow::{Context, Result, ensure};
use drover_e2e::{TestEnv, cases};
use drover_runtime::strategic::{Schema, apply};
use fastrand::Rng;
use serde_json::{Map, Value, json};
use table::{Fields, Strategy};
use tokio::process::Command;

cases! {
    Local: [
        the_merge_keys_match_the_api_servers_openapi,
        generated_patches_agree_with_kubectl,
        unusual_patches_agree_with_kubectl,
    ],
}

/// The variable that asks for more patches than `SEEDS`.
const MORE_SEEDS: &str = "DROVER_E2E_PATCH_SEEDS";
const SEEDS: u64 = 32;
const PODS_PER_PATCH: usize = 10;

async fn the_merge_keys_match_the_api_servers_openapi(env: TestEnv) -> Result<()> {
    fn collect(fields: Fields, path: &str, lists: &mut BTreeSet<String>) {
        for (name, strategy) in fields {
            let path = format!("{path}.{name}");
            let (rule, inner): (_, Fields) = match *strategy {
                Strategy::Object(inner) => (None, inner),
                Strategy::Set => (Some("merge".into()), &[]),
                Strategy::Keyed(key, inner) => (Some(format!("merge {key}")), inner),
                Strategy::KeyedUnions(key, inner) => {
                    (Some(format!("merge,retainKeys {key}")), inner)
                }
            };
            lists.extend(rule.map(|rule| format!("{path} {rule}")));
            collect(inner, &path, lists);
        }
    }
    let mut ours = BTreeSet::new();
    collect(table::POD, "", &mut ours);
    let reference = pod_shape(&env).await?.rules();
    let differences: Vec<_> = ours.symmetric_difference(&reference).collect();
    ensure!(
        differences.is_empty(),
        "only the table or only the OpenAPI has {differences:#?}"
    );
    Ok(())
}

async fn generated_patches_agree_with_kubectl(env: TestEnv) -> Result<()> {
    let shape = pod_shape(&env).await?;
    let seeds = env::var(MORE_SEEDS).map_or(Ok(SEEDS), |seeds| seeds.parse())?;
    let (mut covered, mut refused) = (BTreeSet::new(), 0);
    for seed in 0..seeds {
        let mut generator = Generator {
            rng: Rng::with_seed(seed),
            may_be_invalid: seed % 4 == 3,
        };
        let patch = generator.patch(&shape);
        let pods: Vec<_> = (0..PODS_PER_PATCH)
            .map(|_| generator.original(&shape))
            .collect();
        let accepted = compare(&env, &pods, &patch)
            .await
            .with_context(|| format!("seed {seed}"))?;
        refused += pods.len() - accepted.len();
        for index in accepted {
            shape.record_coverage(&pods[index], &patch, &mut covered);
        }
    }
    // Agreement with kubectl means little unless the patches reached each list and directive.
    let directives = [
        "delete",
        "replace",
        "$retainKeys",
        "$setElementOrder",
        "$deleteFromPrimitiveList",
    ];
    let mut missed = shape.rules();
    missed.extend(directives.map(String::from));
    missed.retain(|rule| !covered.contains(rule));
    ensure!(missed.is_empty(), "no accepted patch covered {missed:#?}");
    let total = usize::try_from(seeds)? * PODS_PER_PATCH;
    ensure!(
        (1..total / 3).contains(&refused),
        "kubectl refused {refused} of {total} pods"
    );
    Ok(())
}

async fn unusual_patches_agree_with_kubectl(env: TestEnv) -> Result<()> {
    let list = |names: &str| {
        names
            .chars()
            .map(|name| json!({"name": name}))
            .collect::<Value>()
    };
    let accepted = [
        json!({"ports": [{"containerPort": 53, "name": "first"}]}),
        json!({"ports": [{"containerPort": 53, "$patch": "delete"}]}),
        json!({"ports": [{"containerPort": "53"}]}),
        json!({"env": [{"name": "d"}, {"name": "a", "$patch": "delete"}], "$setElementOrder/env": list("d")}),
        json!({"env": [{"name": "d", "value": null, "valueFrom": {"$patch": "delete"}}]}),
        json!({"env": {"a": null}, "args": "text", "resources": []}),
        json!({"$setElementOrder/args": ["y", "x"], "$setElementOrder/command": ["x"]}),
    ];
    let refused = [
        json!({"env": [{"value": "v"}]}),
        json!({"env": ["a"]}),
        json!({"env": [[]]}),
        json!({"env": [{"$patch": "delete"}]}),
        json!({"env": [{"name": "a", "$patch": "merge"}]}),
        json!({"resources": {"$patch": null}}),
        json!({"$retainKeys": "name"}),
        json!({"$retainKeys": ["name"], "image": "i"}),
        json!({"$setElementOrder": []}),
        json!({"$setElementOrder/env": "a"}),
        json!({"$setElementOrder/env": [{}]}),
        json!({"$setElementOrder/env": list("a"), "env": null}),
        json!({"$setElementOrder/env": list("a"), "env": list("b")}),
        json!({"$setElementOrder/env": list("ab"), "env": list("ba")}),
        json!({"$setElementOrder/env": list("a"), "env": [{"name": "a"}, {"$patch": "replace"}]}),
        json!({"$setElementOrder/volumeMounts": [], "volumeMounts": []}),
        json!({"$deleteFromPrimitiveList": ["x"]}),
        json!({"$deleteFromPrimitiveList/args": [1]}),
        json!({"$deleteFromPrimitiveList/env": ["a"]}),
    ];
    // One kubectl call covers all cases: each pod has one of the containers, and the patch's other
    // containers are added to the pod without being interpreted.
    let (mut pods, mut containers) = (Vec::new(), Vec::new());
    for (index, mut patch) in accepted.iter().chain(&refused).cloned().enumerate() {
        patch["name"] = format!("c{index}").into();
        let ports = json!([{"containerPort": 53}, {"containerPort": 80}, {"containerPort": 53, "protocol": "UDP"}]);
        let container = json!({"name": patch["name"], "args": ["x", "y"], "env": list("abc"), "ports": ports, "resources": {}});
        pods.push(json!({"spec": {"containers": [container]}}));
        containers.push(patch);
    }
    let applied = compare(&env, &pods, &json!({"spec": {"containers": containers}})).await?;
    ensure!(
        applied.iter().copied().eq(0..accepted.len()),
        "kubectl accepted {applied:?}"
    );
    Ok(())
}

/// Fails unless `apply` and kubectl treat each pod alike. Returns the indices of the pods that both
/// patched.
async fn compare(env: &TestEnv, pods: &[Value], patch: &Value) -> Result<Vec<usize>> {
    let mut pods = pods.to_vec();
    for (index, pod) in pods.iter_mut().enumerate() {
        // kubectl skips a pod that it cannot patch, and a patch may remove a pod's name, so the
        // field `index` identifies each pod in kubectl's output.
        (pod["apiVersion"], pod["kind"], pod["index"]) = ("v1".into(), "Pod".into(), index.into());
    }
    let directory = tempfile::tempdir()?;
    fs::write(
        directory.path().join("pods.json"),
        pods.iter()
            .map(|pod| format!("{pod}\n"))
            .collect::<String>(),
    )?;
    fs::write(directory.path().join("patch.json"), patch.to_string())?;
    let output = Command::new(
        env.cluster
            .kubectl()
            .context("the cluster has no kubectl")?,
    )
    .args([
        "patch",
        "--local",
        "--type=strategic",
        "-o=json",
        "-f=pods.json",
        "--patch-file=patch.json",
    ])
    .current_dir(directory.path())
    .env("KUBECONFIG", directory.path().join("none"))
    .output()
    .await?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        matches!(output.status.code(), Some(0 | 1)),
        "kubectl crashed: {stderr}"
    );
    let mut reference = BTreeMap::new();
    for pod in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
        let pod = pod?;
        reference.insert(serde_json::from_value::<usize>(pod["index"].clone())?, pod);
    }
    for (index, pod) in pods.iter().enumerate() {
        let difference = match (apply(pod, patch, Schema::POD), reference.get(&index)) {
            (Ok(ours), Some(reference)) => first_difference(&ours, reference),
            (Ok(_), None) => Some(format!("only kubectl refuses: {stderr}")),
            (Err(error), Some(_)) => Some(format!("only we refuse: {error}")),
            (Err(_), None) => None,
        };
        ensure!(
            difference.is_none(),
            "{}\npod: {pod}\npatch: {patch}",
            difference.unwrap_or_default()
        );
    }
    Ok(reference.into_keys().collect())
}

fn first_difference(ours: &Value, reference: &Value) -> Option<String> {
    match (ours, reference) {
        _ if ours == reference => None,
        (Value::Object(a), Value::Object(b)) if a.keys().eq(b.keys()) => a
            .iter()
            .find_map(|(name, a)| Some(format!(".{name}{}", first_difference(a, &b[name])?))),
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            (0..a.len()).find_map(|index| {
                Some(format!(
                    "[{index}]{}",
                    first_difference(&a[index], &b[index])?
                ))
            })
        }
        _ => Some(format!(" is {ours}, but kubectl gives {reference}")),
    }
}

/// The part of a Pod that the test generates. The shape is read from the OpenAPI, so it is
/// independent of the table.
#[derive(Default)]
struct Shape {
    /// The path, strategy and merge key, if the OpenAPI gives a strategy.
    rule: Option<String>,
    key: Option<String>,
    is_list: bool,
    /// The fields of the object, or of each item. A scalar has none.
    fields: BTreeMap<String, Shape>,
}

/// Fields that are generated though no list in them merges.
const UNMERGED_FIELDS: &[&str] = &[
    "args",
    "labels",
    "nodeSelector",
    "tolerations",
    "hostPath",
    "emptyDir",
    "resources",
];

async fn pod_shape(env: &TestEnv) -> Result<Shape> {
    let request = http::Request::get("/openapi/v3/api/v1").body(Vec::new())?;
    let mut openapi: Value = env.cluster.client().request(request).await?;
    let schemas = &mut openapi["components"]["schemas"];
    schemas["io.k8s.api.core.v1.Pod"]["properties"]["status"] = Value::Null;
    let mut shape = Shape::read(schemas, &schemas["io.k8s.api.core.v1.Pod"], "");
    shape.fields.remove("note");
    Ok(shape)
}

impl Shape {
    fn read(schemas: &Value, property: &Value, path: &str) -> Self {
        let text = |name: &str| property[name].as_str().map(String::from);
        let key = text("x-kubernetes-patch-merge-key");
        let rule = text("x-kubernetes-patch-strategy").map(|strategy| {
            format!("{path} {strategy} {}", key.as_deref().unwrap_or_default())
                .trim_end()
                .into()
        });
        let is_list = property["type"] == "array";
        let item = if is_list {
            &property["items"]
        } else {
            property
        };
        let reference = item["allOf"][0]["$ref"].as_str().or(item["$ref"].as_str());
        let item = reference
            .and_then(|name| name.rsplit('/').next())
            .map_or(item, |name| &schemas[name]);
        let mut fields = BTreeMap::new();
        for (name, property) in item["properties"].as_object().into_iter().flatten() {
            let field = Self::read(schemas, property, &format!("{path}.{name}"));
            if !field.rules().is_empty() || UNMERGED_FIELDS.contains(&&**name) {
                fields.insert(name.clone(), field);
            }
        }
        if item["type"] == "object" {
            // kubectl lets an unknown field through as long as it is a scalar.
            fields.insert("note".into(), Self::default());
        }
        Self {
            rule,
            key,
            is_list,
            fields,
        }
    }

    fn rules(&self) -> BTreeSet<String> {
        self.fields
            .values()
            .flat_map(Self::rules)
            .chain(self.rule.clone())
            .collect()
    }

    /// Records the rules and directives that take effect when `patch` is applied to `original`.
    fn record_coverage(&self, original: &Value, patch: &Value, covered: &mut BTreeSet<String>) {
        match (original, patch) {
            (Value::Object(original), Value::Object(patch)) => {
                if let Some(directive) = patch.get("$patch") {
                    return covered.extend(directive.as_str().map(String::from));
                }
                let directives = patch.keys().filter(|name| name.starts_with('$'));
                covered.extend(
                    directives
                        .filter_map(|name| name.split('/').next())
                        .map(String::from),
                );
                for (name, field) in &self.fields {
                    if let (Some(original), Some(patch)) = (original.get(name), patch.get(name)) {
                        field.record_coverage(original, patch, covered);
                    }
                }
            }
            (Value::Array(items), Value::Array(changes))
                if !changes.contains(&json!({"$patch": "replace"})) =>
            {
                let id = |item: &Value| self.key.as_ref().map_or(item, |key| &item[key]).clone();
                for change in changes {
                    if let Some(item) = items.iter().find(|item| id(item) == id(change)) {
                        covered.extend(self.rule.clone());
                        self.record_coverage(item, change, covered);
                    }
                }
            }
            _ => {}
        }
    }
}

struct Generator {
    rng: Rng,
    /// Whether the patch may have errors. One error hides every other effect, so most patches have
    /// none.
    may_be_invalid: bool,
}

impl Generator {
    fn one_in(&mut self, chances: u8) -> bool {
        self.rng.u8(..chances) == 0
    }

    fn should_be_invalid(&mut self) -> bool {
        self.may_be_invalid && self.one_in(40)
    }

    /// Picks from a few merge key values, so that the original and the patch often share one.
    fn ids(&mut self, shape: &Shape) -> Vec<Value> {
        let is_port = shape.key.as_deref() == Some("containerPort");
        let id = |n| {
            if is_port {
                json!(80 + n)
            } else {
                json!(format!("k{n}"))
            }
        };
        let mut ids: Vec<_> = (0..5).map(id).collect();
        self.rng.shuffle(&mut ids);
        ids.truncate(if self.one_in(30) {
            0
        } else {
            self.rng.usize(1..5)
        });
        ids
    }

    fn original(&mut self, shape: &Shape) -> Value {
        if !shape.is_list {
            return self.original_item(shape);
        }
        let mut ids = self.ids(shape);
        if shape.key.is_some() && self.one_in(4) {
            ids.extend(self.rng.choice(&ids).cloned());
        }
        let item = |id| match &shape.key {
            Some(key) => with_field(self.original_item(shape), key, id),
            None if shape.fields.is_empty() => id,
            None => self.original_item(shape),
        };
        ids.into_iter().map(item).collect()
    }

    fn original_item(&mut self, shape: &Shape) -> Value {
        if shape.fields.is_empty() {
            return format!("old{}", self.rng.u8(..)).into();
        }
        let field = |(name, field)| (!self.one_in(6)).then(|| (name, self.original(field)));
        shape.fields.iter().filter_map(field).collect()
    }

    fn patch(&mut self, shape: &Shape) -> Value {
        let mut patch = Map::new();
        for (name, field) in &shape.fields {
            match self.rng.u8(..20) {
                0..=2 => {}
                3 => _ = patch.insert(name.clone(), Value::Null),
                _ if field.is_list => self.patch_list(field, name, &mut patch),
                _ if field.fields.is_empty() => {
                    _ = patch.insert(name.clone(), self.rng.u8(..).into())
                }
                _ => {
                    let mut value = self.patch_item(field, None);
                    if self.one_in(14) {
                        let directive = if self.should_be_invalid() {
                            "merge"
                        } else {
                            ["delete", "replace"][self.rng.usize(..2)]
                        };
                        value["$patch"] = directive.into();
                    }
                    patch.insert(name.clone(), value);
                }
            }
        }
        patch.into()
    }

    fn patch_item(&mut self, shape: &Shape, key: Option<&str>) -> Value {
        let mut patch = self.patch(shape);
        if self.one_in(8) {
            let mut keep = |name: &&String| {
                if patch[*name].is_null() {
                    self.rng.bool()
                } else {
                    !self.should_be_invalid()
                }
            };
            let names = shape
                .fields
                .keys()
                .filter(|name| keep(name))
                .map(String::as_str)
                .chain(key);
            patch["$retainKeys"] = names.collect();
        }
        patch
    }

    fn patch_list(&mut self, shape: &Shape, name: &str, patch: &mut Map<String, Value>) {
        let mut order = self.ids(shape);
        let mut ids = Vec::new();
        for id in &order {
            if !self.one_in(3) {
                ids.push(id.clone());
            }
        }
        let mut items = ids.clone();
        if let Some(key) = &shape.key {
            items = ids
                .iter()
                .map(|id| with_field(self.patch_item(shape, Some(key)), key, id.clone()))
                .collect();
            if shape.fields.len() == 1 && !ids.is_empty() && self.one_in(5) {
                items.push(with_field(self.patch(shape), key, ids[0].clone()));
                order.push(ids[0].clone());
            }
            for id in self
                .ids(shape)
                .into_iter()
                .take(self.rng.usize(..4).saturating_sub(1))
            {
                items.insert(
                    self.rng.usize(..=items.len()),
                    json!({key: id, "$patch": "delete"}),
                );
            }
            if self.one_in(12) {
                items.insert(0, json!({"$patch": "replace"}));
            }
            if self.should_be_invalid() {
                items.push(json!({"note": "keyless"}));
            }
            order = order.into_iter().map(|id| json!({key: id})).collect();
        } else if !shape.fields.is_empty() {
            (items, order) = (ids.iter().map(|_| self.patch(shape)).collect(), Vec::new());
        } else if self.one_in(3) {
            // kubectl leaves it to chance whether a value is added or deleted first.
            let unwanted = self.ids(shape).into_iter().filter(|id| !ids.contains(id));
            patch.insert(
                format!("$deleteFromPrimitiveList/{name}"),
                unwanted.collect(),
            );
        }
        if !order.is_empty() && self.one_in(3) {
            if self.should_be_invalid() {
                order.reverse();
            }
            patch.insert(format!("$setElementOrder/{name}"), order.into());
            if items.is_empty() {
                return;
            }
        }
        patch.insert(name.into(), items.into());
    }
}

fn with_field(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}
