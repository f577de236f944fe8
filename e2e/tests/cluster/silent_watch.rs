//! Tests of a watch whose connection stays open but delivers nothing.

use anyhow::Result;
use drover_e2e::{Binary, Json, TestEnv, cases, faults::Proxy, fixtures::*, kinds::*, poll};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

cases! {
    Local: [a_silent_watch_is_logged_and_resumed_within_45_seconds],
}

async fn a_silent_watch_is_logged_and_resumed_within_45_seconds(env: TestEnv) -> Result<()> {
    let proxy = Proxy::start(&env).await?;
    let controller = proxy.spawn(Binary::Sandbox, &[])?.ready().await?;
    let sandboxes = env.api(SANDBOX);

    // The controller deletes this BatchSandbox at its `expireTime`, and that request marks the
    // deadline on the controller's own clock.
    let mut expiring = sandbox(0);
    expiring["spec"]["expireTime"] =
        json!((Timestamp::now() + SignedDuration::from_secs(45)).to_string());
    sandboxes.create("deadline", expiring).await?;
    sandboxes.until_is("deadline", "AllReady").await?;

    proxy.silence_watches();
    let before = proxy.requests().len();
    sandboxes.create("missed", sandbox(0)).await?;
    let later_requests = || proxy.requests().split_off(before);
    let first = poll("a new watch or the deadline", || async {
        Ok(later_requests().into_iter().find(|request| {
            request.resource() == SANDBOX.plural
                && (request.is_watch() || request.method == "DELETE")
        }))
    })
    .await?;
    assert!(first.is_watch(), "expected a new watch before {first}");

    sandboxes.until_is("missed", "AllReady").await?;
    let is_reported = |line: &Value| {
        line["level"] == "WARN"
            && line.text("/message") == "the watch has gone silent; restarting it"
    };
    controller
        .until_logged("the silence to be logged", is_reported)
        .await?;
    let lists = later_requests()
        .into_iter()
        .filter(|request| request.to_string().starts_with("GET batchsandboxes "));
    assert_eq!(
        lists.count(),
        0,
        "expected the watch to resume from its resourceVersion, without a list"
    );
    Ok(())
}
