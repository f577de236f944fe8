use serde_json::{Value, json};

use crate::{sandbox::spec::ParsedSandbox, testing::*};

fn choose(sandbox: Value, pools: &[Value], profile: Value) -> Result<String, String> {
    let config = decode(
        &json!({"data": {"profiles": json!([merged(json!({"name": "default"}), profile)]).to_string()}}),
    );
    super::choose(
        &ParsedSandbox::new(decode(&merged(pooled("s", 1), sandbox))),
        &decode_all(pools),
        Some(&config),
    )
    .map_err(|cause| cause.message)
}

fn template(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

#[test]
fn each_filter_passes_what_it_should() {
    let requests =
        |cpu: Value| json!({"name": "c", "image": "i", "resources": {"requests": {"cpu": cpu}}});
    let offer = template(
        json!({"containers": [requests(json!("500m")), requests(json!(1))], "nodeSelector": {"zone": "a"}}),
    );
    let pool = merged(
        merged(pool([0; 4]), offer),
        json!({"metadata": {"labels": {"zone": "hidden", "cores": "8"}}}),
    );
    let required = |operator: &str, key: &str, value: &str| {
        let never = json!({"matchExpressions": [{"key": "absent", "operator": "Exists"}]});
        let terms = json!([never, {"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}]);
        template(
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}}),
        )
    };
    let labelled = |cores: &str| json!({"metadata": {"labels": {"cores": cores}}});
    let cases = [
        (
            "image",
            template(json!({"containers": [{"image": "x"}, {"image": "i"}]})),
            template(json!({"containers": [{"image": "x"}]})),
        ),
        (
            "resource",
            template(json!({"containers": [requests(json!("1.5"))]})),
            template(json!({"containers": [requests(json!("1501m"))]})),
        ),
        (
            "nodeselector",
            template(json!({"nodeSelector": {"zone": "a", "cores": "8"}})),
            template(json!({"nodeSelector": {"zone": "hidden"}})),
        ),
        (
            "nodeselector",
            required("In", "zone", "a"),
            required("NotIn", "zone", "a"),
        ),
        (
            "nodeselector",
            required("Exists", "zone", ""),
            required("DoesNotExist", "zone", ""),
        ),
        (
            "nodeselector",
            required("Gt", "cores", "7"),
            required("Lt", "cores", "8"),
        ),
        ("labelselector", labelled("8"), labelled("4")),
    ];
    for (filter, fits, does_not) in cases {
        let profile = json!({"plugins": {"predicate": ["unknown", filter]}, "pluginConf": [{"name": "labelselector", "args": {"keys": ["cores"]}}]});
        let choose = |sandbox| choose(sandbox, std::slice::from_ref(&pool), profile.clone());
        assert_eq!(
            [choose(fits), choose(does_not)],
            [
                Ok("p".into()),
                Err(format!("no pool fits: p fails the filter {filter}"))
            ]
        );
        assert_eq!(choose(json!({})).is_ok(), filter != "labelselector");
    }
}

#[test]
fn the_highest_score_wins_and_then_the_lowest_name() {
    let pools =
        [("a", 0, 0), ("b", 4, 1), ("c", 4, 1), ("d", 4, 3)].map(|(name, total, allocated)| {
            let status =
                json!({"revision": "", "total": total, "allocated": allocated, "available": 0});
            merged(
                pool([0; 4]),
                json!({"metadata": {"name": name}, "status": status}),
            )
        });
    let packing = json!({
        "plugins": {"score": [{"name": "resbalance", "weight": 1}]},
        "pluginConf": [{"name": "resbalance", "args": {"strategy": "MostAllocated"}}],
    });
    assert_eq!(choose(json!({}), &pools, packing).unwrap(), "d");
    assert_eq!(
        choose(
            json!({}),
            &pools,
            json!({"plugins": "unreadable, so the built-in profile"})
        )
        .unwrap(),
        "b"
    );
}
