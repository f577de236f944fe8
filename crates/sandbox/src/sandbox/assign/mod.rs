//! Chooses a Pool for a sandbox whose `poolRef` is `*`.
//!
//! As in kube-scheduler, a profile names the filters that a Pool must pass, and the plugins that
//! score the remaining Pools. The profiles are JSON in a ConfigMap. Their format is that of
//! OpenSandbox, the project that defines this API.

mod filters;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_api::sandbox::Pool;
use drover_core::{conditions::Cause, meta::MetaExt};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;
use serde_json::Value;

use self::filters::Requirements;
use super::spec::ParsedSandbox;
use crate::reasons;

pub(super) const CONFIG_MAP: &str = "pool-assign-profiles";
/// The only scoring plugin. It prefers the Pool with the smallest share of its pods in use, or with
/// the strategy `MostAllocated` the Pool with the largest share.
const BALANCE_PLUGIN: &str = "resbalance";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Profile {
    name: String,
    plugins: Plugins,
    plugin_conf: Option<Vec<Arguments>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Plugins {
    predicate: Option<Vec<String>>,
    score: Option<Vec<Weight>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Weight {
    name: String,
    weight: f64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    name: String,
    args: Value,
}

impl Profile {
    /// The profile called `default`, or else the built-in profile.
    fn of(config: Option<&ConfigMap>) -> Self {
        let json = config.and_then(|config| config.data.as_ref()?.get("profiles"));
        let profiles: Option<Vec<Self>> = json.and_then(|json| serde_json::from_str(json).ok());
        let mut profiles = profiles.into_iter().flatten();
        let configured = profiles.find(|profile| profile.name == "default");
        configured.unwrap_or_else(Self::built_in)
    }

    fn built_in() -> Self {
        let mut profile = Self::default();
        let filters = ["image", "resource", "nodeselector"].map(String::from);
        profile.plugins.predicate = Some(filters.into());
        profile.plugins.score = Some(vec![Weight {
            name: BALANCE_PLUGIN.into(),
            weight: 100.0,
        }]);
        profile
    }

    fn arguments(&self, plugin: &str) -> &Value {
        let mut all = self.plugin_conf.iter().flatten();
        let arguments = all.find(|arguments| arguments.name == plugin);
        arguments.map_or(&Value::Null, |arguments| &arguments.args)
    }

    fn score(&self, pool: &Pool) -> f64 {
        let Some(status) = pool.status.as_ref().filter(|status| status.total > 0) else {
            return 0.0;
        };
        let used = f64::from(status.allocated) / f64::from(status.total);
        let prefers_used = self.arguments(BALANCE_PLUGIN)["strategy"] == "MostAllocated";
        let balance = if prefers_used { used } else { 1.0 - used };
        let plugins = self.plugins.score.iter().flatten();
        let plugins = plugins.filter(|plugin| plugin.name == BALANCE_PLUGIN);
        plugins.map(|plugin| plugin.weight * balance).sum()
    }
}

/// The name of the best of `pools`, or the reason why each one does not fit. The pools are in order
/// of name.
pub(super) fn choose(
    sandbox: &ParsedSandbox,
    pools: &[Arc<Pool>],
    config: Option<&ConfigMap>,
) -> Result<String, Cause> {
    let (profile, requirements) = (Profile::of(config), Requirements::of(sandbox)?);
    let mut best: Option<(f64, &Pool)> = None;
    let mut refusals = Vec::new();
    for pool in pools.iter().filter(|pool| !pool.is_terminating()) {
        let (mut filters, score) = (
            profile.plugins.predicate.iter().flatten(),
            profile.score(pool),
        );
        match filters.find(|filter| !requirements.passes(filter, profile.arguments(filter), pool)) {
            Some(filter) => refusals.push(format!("{} fails the filter {filter}", pool.name())),
            None if best.is_some_and(|(best_score, _)| best_score >= score) => {}
            None => best = Some((score, pool)),
        }
    }
    let message = match best {
        Some((_, pool)) => return Ok(pool.name().to_owned()),
        None if refusals.is_empty() => "no pool fits: this namespace has none".into(),
        None => format!("no pool fits: {}", refusals.join("; ")),
    };
    Err(Cause::new(reasons::NO_MATCHING_POOL, message))
}
