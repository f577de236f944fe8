//! Which images a deleted snapshot leaves for deletion.

use super::*;

/// Deletes a snapshot that has succeeded with `image`, or with its own image, and returns the images that are recorded.
fn recorded(image: Option<&str>, spec: Value, flags: &[&str]) -> Vec<Value> {
    let mut cluster = chosen(merged(ordinary(), json!({"spec": spec})), flags);
    cluster.edit(SNAPSHOT, "n", |snapshot| {
        snapshot["status"]["phase"] = json!("Succeed");
        if let Some(image) = image {
            snapshot["status"]["containers"][0]["imageUri"] = json!(image);
        }
    });
    // A template that names the image keeps the record from being acted on.
    let image = &stored(&cluster).containers()[0].image_uri.clone();
    cluster.patch(
        "BatchSandbox",
        "s",
        json!({"spec": {"template": {"spec": {"containers": [{"image": image}]}}}}),
    );
    assert!(
        cluster
            .delete(SNAPSHOT, "n")
            .settle()
            .find(SNAPSHOT, "n")
            .is_none()
    );
    assert!(cluster.all("Job").is_empty());
    Vec::from_iter(
        cluster
            .all("ConfigMap")
            .iter()
            .map(|it| it["data"]["images"].clone()),
    )
}

#[test]
fn only_the_images_that_this_release_has_made_for_the_snapshot_are_deleted() {
    let own = recorded(None, json!({}), &[]);
    let [Value::String(own)] = &own[..] else {
        panic!("{own:?}")
    };
    assert!(own.starts_with("r.example/s/ns:snap-"), "{own}");

    let of_release_1 = "r.example/s/s-c:snap-gen2";
    let of_another_tenant = own.replace("/ns:", "/other:");
    let of_another_snapshot = format!("{own}0");
    for image in [of_release_1, &of_another_tenant, &of_another_snapshot] {
        assert_eq!(recorded(Some(image), json!({}), &[]), [""; 0], "{image}");
    }
    assert_eq!(
        recorded(None, json!({"deletionPolicy": "Retain"}), &[]),
        [""; 0]
    );
    assert_eq!(
        recorded(None, json!({}), &["--snapshot-keep-images"]),
        [""; 0]
    );
}
