//! The upgrade from the last release. The scenarios are in `drover_e2e::upgrade`, which xtask
//! shares.

use anyhow::Result;
use drover_e2e::{TestEnv, cases, upgrade};

cases! {
    OwnControlPlane: [takes_over_the_recorded_states_of_the_last_release],
}

async fn takes_over_the_recorded_states_of_the_last_release(env: TestEnv) -> Result<()> {
    upgrade::from_recordings(&env.cluster, &env.binaries).await
}
