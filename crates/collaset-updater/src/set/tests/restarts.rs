//! Restarting all pods by `spec.restartAt`.

use drover_core::conditions::stored_time;
use jiff::SignedDuration;

use super::*;

fn restart_in(world: &mut World, seconds: i64) -> &mut World {
    let time = stored_time(world.wait(1).cluster.now() + SignedDuration::from_secs(seconds));
    world.edit("restartAt", json!(time)).settle()
}

fn restarts(world: &World) -> Vec<&Value> {
    Vec::from_iter(
        world
            .members()
            .iter()
            .map(|pod| pod.at("/status/containerStatuses/0/restartCount")),
    )
}

fn with_image(replicas: usize, image: &str) -> World {
    let mut world = World::new(replicas);
    world.image(image).settle();
    world
}

#[test]
fn each_pod_is_restarted_once_in_place_within_max_unavailable() {
    let mut world = with_image(3, "app:1");
    let uids = world.uids();
    for (count, image) in [(1, "app:1@sha256:1"), (2, "app@sha256:1")] {
        restart_in(&mut world, 0).assert_clean();
        assert_eq!((world.uids(), world.fewest_ready()), (uids.clone(), 2));
        assert_eq!(
            (restarts(&world), world.count(image)),
            (vec![&json!(count); 3], 3)
        );
    }
    assert_eq!(world.image("app:2").settle().count("app:2"), 3);
}

#[test]
fn a_restart_waits_for_its_time_and_for_the_end_of_a_pause() {
    let mut world = with_image(1, "app:1");
    restart_in(&mut world, 60).assert_clean();
    world.edit("paused", json!(true)).wait(60).settle();
    assert_eq!(restarts(&world), [0]);
    assert_eq!(restarts(world.edit("paused", json!(false)).settle()), [1]);
}

#[test]
fn a_pod_that_always_pulls_its_image_is_recreated_once() {
    let mut world = with_image(2, "app:latest");
    restart_in(&mut world, 0).assert_clean();
    assert_eq!(
        (world.writes_like("delete Pod"), world.count("app:latest")),
        (2, 2)
    );
}
