//! Chooses a pool for a sandbox whose `poolRef` is `*`.

mod filters;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_api::sandbox::Pool;
use drover_core::{conditions::Cause, meta::MetaExt};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;
use serde_json::Value;

use self::filters::Needs;
use super::spec::ParsedSandbox;
use crate::reasons;

pub(super) const CONFIG_MAP: &str = "pool-assign-profiles";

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
        let configured = || {
            let profiles: Vec<Self> =
                serde_json::from_str(config?.data.as_ref()?.get("profiles")?).ok()?;
            profiles
                .into_iter()
                .find(|profile| profile.name == "default")
        };
        let plugins = || Plugins {
            predicate: Some(
                ["image", "resource", "nodeselector"]
                    .map(String::from)
                    .into(),
            ),
            score: Some(vec![Weight {
                name: "resbalance".into(),
                weight: 100.0,
            }]),
        };
        configured().unwrap_or_else(|| Self {
            plugins: plugins(),
            ..Self::default()
        })
    }

    fn arguments(&self, plugin: &str) -> &Value {
        self.plugin_conf
            .iter()
            .flatten()
            .find(|conf| conf.name == plugin)
            .map_or(&Value::Null, |conf| &conf.args)
    }

    fn score(&self, pool: &Pool) -> f64 {
        let Some(status) = pool.status.as_ref().filter(|status| status.total > 0) else {
            return 0.0;
        };
        let used = f64::from(status.allocated) / f64::from(status.total);
        let balance = if self.arguments("resbalance")["strategy"] == "MostAllocated" {
            used
        } else {
            1.0 - used
        };
        self.plugins
            .score
            .iter()
            .flatten()
            .filter(|plugin| plugin.name == "resbalance")
            .map(|plugin| plugin.weight * balance)
            .sum()
    }
}

/// The name of the best of `pools`, or the reason why each one does not fit. The pools are in order
/// of name.
pub(super) fn choose(
    sandbox: &ParsedSandbox,
    pools: &[Arc<Pool>],
    config: Option<&ConfigMap>,
) -> Result<String, Cause> {
    let (profile, needs) = (Profile::of(config), Needs::of(sandbox)?);
    let mut best: Option<(f64, &Pool)> = None;
    let mut refusals = Vec::new();
    for pool in pools.iter().filter(|pool| !pool.is_terminating()) {
        match profile
            .plugins
            .predicate
            .iter()
            .flatten()
            .find(|filter| !needs.passes(filter, profile.arguments(filter), pool))
        {
            Some(filter) => refusals.push(format!("{} fails the filter {filter}", pool.name())),
            None => {
                best = best
                    .filter(|(score, _)| *score >= profile.score(pool))
                    .or(Some((profile.score(pool), pool)))
            }
        }
    }
    let why = if refusals.is_empty() {
        "this namespace has none".into()
    } else {
        refusals.join("; ")
    };
    best.map(|(_, pool)| pool.name().to_owned())
        .ok_or_else(|| Cause::new(reasons::NO_MATCHING_POOL, format!("no pool fits: {why}")))
}
