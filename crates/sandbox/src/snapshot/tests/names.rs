//! The names of a snapshot's images and Jobs.

use super::*;
use crate::snapshot::{
    image,
    job::{self, JobRole},
};

fn image_of(snapshot: &Value, container: &str) -> String {
    let sandbox = decode(&pooled("s", 1));
    image::of_container(&decode(snapshot), &sandbox, container, &options(&[]))
}

#[test]
fn no_two_snapshots_share_an_image_or_a_job() {
    let image = |name: &str, uid| image_of(&snapshot(name, uid), "c");
    let id = "0123456789abcdef".repeat(2);
    let prefix = format!("r.example/s/ns:snap-{id}-s-c-");
    assert!(image(&format!("osb-snap-{id}"), "u").starts_with(&prefix));
    assert_ne!(image("n", "one"), image("n", "other"));

    let job = |name: &str, uid, flags: &[&str]| {
        job::name(
            &decode(&snapshot(name, uid)),
            JobRole::Commit,
            &options(flags),
        )
    };
    assert_eq!(job("n", "u", &[]), "n-commit");
    for (name, flags) in [
        ("n".to_owned(), &["--commit-job-namespace=jobs"][..]),
        ("n".repeat(99), &[]),
    ] {
        assert_ne!(job(&name, "one", flags), job(&name, "other", flags));
        assert!(job(&name, "one", flags).len() <= 63);
    }
}

#[test]
fn a_tag_is_legal_and_unique_however_long_the_names() {
    let long = merged(
        ordinary(),
        json!({"spec": {"sandboxName": "s".repeat(253)}}),
    );
    let tags = ["a", "b"].map(|end| {
        let image = image_of(&long, &format!("{}{end}", "c".repeat(62)));
        image.strip_prefix("r.example/s/ns:").unwrap().to_owned()
    });
    assert!(
        tags[0] != tags[1] && tags[0].len() == 128 && tags[0].contains("sss-ccc"),
        "{tags:?}"
    );
    let image = image_of(&pause(), "c");
    assert!(
        image.starts_with("r.example/s/ns:snap-gen1-s-c-"),
        "{image}"
    );
}
