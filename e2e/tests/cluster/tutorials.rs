//! Runs the commands of each tutorial, from its page, on an empty cluster.

use anyhow::Result;
use drover_e2e::{Binary, TestEnv, binaries::EXECUTOR, cases, images, pages};

cases! {
    OwnNode: [
        the_sandbox_tutorial_evaluates_100_inputs,
        the_batch_tutorial_processes_a_csv_file_in_two_stages,
        the_collaset_tutorial_promotes_a_canary_and_rolls_back,
        the_claims_tutorial_gives_each_session_a_pod,
    ],
}

async fn run(env: &TestEnv, binary: Binary, page: &str) -> Result<()> {
    images::load_from_registry(env, binary.name()).await?;
    pages::run(env, &pages::steps(&format!("docs/tutorials/{page}.md"))?).await
}

async fn the_sandbox_tutorial_evaluates_100_inputs(env: TestEnv) -> Result<()> {
    images::load_from_registry(&env, EXECUTOR).await?;
    run(&env, Binary::Sandbox, "sandbox").await
}

async fn the_batch_tutorial_processes_a_csv_file_in_two_stages(env: TestEnv) -> Result<()> {
    run(&env, Binary::Batch, "batch").await?;

    // The chart has left its CRD, which the README's example needs too.
    let _controller = env.spawn(Binary::Batch, &[])?.ready().await?;
    pages::run(&env, &pages::steps("README.md")?[..1]).await
}

async fn the_collaset_tutorial_promotes_a_canary_and_rolls_back(env: TestEnv) -> Result<()> {
    run(&env, Binary::CollaSet, "collaset").await
}

async fn the_claims_tutorial_gives_each_session_a_pod(env: TestEnv) -> Result<()> {
    run(&env, Binary::ClaimSet, "claims").await
}
