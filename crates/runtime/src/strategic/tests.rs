//! Examples of the rules of a strategic merge patch, and the cases that the cluster tests cannot
//! compare with kubectl's result.

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{PATCH, RETAIN_KEYS, Schema, apply};

fn task(process: &Value) -> Value {
    json!({"spec": {"process": process}})
}

fn env(names: &str) -> Value {
    names.chars().map(|name| json!({"name": name})).collect()
}

#[test]
fn a_task_takes_each_kind_of_patch() {
    let original =
        json!({"args": ["x", "y"], "env": env("abc"), "future": {"a": 1, "b": [{"name": "a"}]}});
    let cases = [
        (json!({"args": ["z"]}), "args", json!(["z"])),
        (json!({"args": null}), "args", Value::Null),
        (
            json!({"$deleteFromPrimitiveList/args": ["x"]}),
            "args",
            json!(["y"]),
        ),
        (
            json!({"args": ["x", "z"], "$deleteFromPrimitiveList/args": ["x"]}),
            "args",
            json!(["z"]),
        ),
        (json!({"env": env("d")}), "env", env("dabc")),
        (json!({"env": env("bd")}), "env", env("abdc")),
        (
            json!({"env": [{"name": "b", "$patch": "delete"}]}),
            "env",
            env("ac"),
        ),
        (
            json!({"env": [{"name": "d"}, {"$patch": "replace"}]}),
            "env",
            env("d"),
        ),
        (
            json!({"$setElementOrder/env": env("cab")}),
            "env",
            env("cab"),
        ),
        (
            json!({"$setElementOrder/env": [], "env": env("bd")}),
            "env",
            env("abdc"),
        ),
        (
            json!({"future": {"a": null, "b": env("d")}}),
            "future",
            json!({"b": env("d")}),
        ),
        (
            json!({"future": {"$retainKeys": ["a"]}}),
            "future",
            json!({"a": 1}),
        ),
        (
            json!({"future": {"$patch": "replace", "c": 1}}),
            "future",
            json!({"c": 1}),
        ),
        (json!({"future": {"$patch": "delete"}}), "future", json!({})),
        (
            json!({"new": {"a": null, "b": {"$patch": "delete"}, "c": 1}}),
            "new",
            json!({"c": 1}),
        ),
    ];
    for (patch, field, value) in cases {
        let mut expected = original.as_object().unwrap().clone();
        expected.insert(field.into(), value);
        expected.retain(|_, value| !value.is_null());
        assert_eq!(
            apply(&task(&original), &task(&patch), Schema::TASK),
            Ok(task(&expected.into())),
            "{patch}"
        );
    }
}

#[test]
fn a_fault_is_named_by_its_path() {
    let original = json!({"spec": {"containers": env("a"), "volumes": [{}], "a\nb": {}}});
    let cases = [
        (
            json!({"containers": [{"name": "a"}, {}]}),
            r#"containers[1]: the merge key "name" is missing"#,
        ),
        (
            json!({"containers": [{"name": []}]}),
            r#"containers[0]: the merge key "name" must be a string"#,
        ),
        (
            json!({"containers": [null]}),
            "containers[0]: an object is required",
        ),
        (
            json!({"volumes": env("a")}),
            "volumes[0]: in the original, the merge key",
        ),
        (
            json!({"a\nb": {"$patch": "merge"}}),
            r"a\nb: $patch must be",
        ),
        (
            json!({"$retainKeys": [], "x": 1}),
            "x: the field is set, but $retainKeys leaves it out",
        ),
        (
            json!({"$deleteFromPrimitiveList/x": null}),
            "$deleteFromPrimitiveList/x: a list is required",
        ),
        (
            json!({"$setElementOrder/containers": [{}]}),
            "$setElementOrder/containers[0]: the merge key",
        ),
        (
            json!({"$setElementOrder/containers": env("ab"), "containers": env("ba")}),
            "containers[1]: $setElementOrder omits",
        ),
    ];
    for (patch, start) in cases {
        let message = apply(&original, &json!({"spec": patch}), Schema::POD)
            .unwrap_err()
            .to_string();
        assert!(message.starts_with(&format!("spec.{start}")), "{message}");
    }
    let message = apply(&original, &json!([]), Schema::POD)
        .unwrap_err()
        .to_string();
    assert_eq!(message, "the top level: an object is required");
    assert_eq!(apply(&original, &Value::Null, Schema::POD), Ok(original));
}

/// A quadratic merge would take minutes.
#[test]
fn a_long_list_is_reversed_quickly() {
    let forwards: Vec<_> = (0..20_000).map(|name| json!({"name": name})).collect();
    let backwards: Vec<_> = forwards.iter().rev().collect();
    let patch = task(&json!({"env": backwards, "$setElementOrder/env": backwards}));
    let merged = apply(&task(&json!({"env": forwards})), &patch, Schema::TASK);
    assert!(merged == Ok(task(&json!({"env": backwards}))));
}

fn any_document() -> impl Strategy<Value = Value> {
    const NAMES: &[&str] = &[
        "name",
        "containers",
        "finalizers",
        PATCH,
        RETAIN_KEYS,
        "$setElementOrder/containers",
        "$setElementOrder/finalizers",
        "$deleteFromPrimitiveList/finalizers",
    ];
    let leaves = vec![
        json!(null),
        json!(1),
        json!("name"),
        json!("delete"),
        json!("replace"),
        env("ab"),
    ];
    let object = |values| prop::collection::vec((prop::sample::select(NAMES), values), 0..4);
    let value = prop::sample::select(leaves).prop_recursive(3, 24, 3, move |inner| {
        let list = prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from);
        prop_oneof![list, object(inner).prop_map(Value::from_iter)]
    });
    object(value.boxed()).prop_map(Value::from_iter)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn nothing_panics(original in any_document(), patch in any_document()) {
        for part in ["metadata", "spec"] {
            let _ = apply(&json!({part: original}), &json!({part: patch}), Schema::POD);
        }
    }
}
