//! Builds the RadixBatch and the ConfigMaps that the `run` command creates. This module does no I/O.

use std::hash::{DefaultHasher, Hash, Hasher};

use drover_api::batch::{ItemFormat, ItemSource, MAX_JOB_BYTES, MAX_SOURCES};
use serde_json::{Value, json};

use crate::{cli::RunArgs, error::Error, kind::Kind};

/// A ConfigMap holds at most 1 MiB.
const SOURCE_BYTES: usize = 768 << 10;
const KEY: &str = "items";
/// The longest part of a file's name that is used in a batch's name.
const STEM_LENGTH: usize = 40;

pub(crate) struct NewBatch {
    pub(crate) name: String,
    pub(crate) batch: Value,
    pub(crate) config_maps: Vec<Value>,
}

impl NewBatch {
    /// `salt` sets the generated names apart from those of an earlier batch with the same `items`.
    pub(crate) fn new(
        args: &RunArgs,
        items: &[String],
        format: Option<ItemFormat>,
        salt: impl Hash,
    ) -> Result<Self, Error> {
        let mut hasher = DefaultHasher::new();
        (items, salt).hash(&mut hasher);
        let suffix = format!("{:08x}", hasher.finish() as u32);
        let name = args
            .name
            .clone()
            .unwrap_or_else(|| format!("{}-{suffix}", stem(args)));

        let (mut sources, mut config_maps) = (Vec::new(), Vec::new());
        for (number, text) in split(items, args.items_per_job.map_or(1, |it| it as usize))?
            .into_iter()
            .enumerate()
        {
            let config_map = format!("{name}-items-{suffix}-{number}");
            config_maps.push(json!({
                "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": config_map},
                "immutable": true, "data": {KEY: text},
            }));
            sources.push(ItemSource {
                config_map,
                key: KEY.into(),
                format,
            });
        }
        let resource = Kind::RadixBatch.resource();
        let mut batch = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": name}});
        // A merge leaves out the fields that are null.
        json_patch::merge(&mut batch, &json!({"spec": spec(args, &sources)}));
        Ok(Self {
            name,
            batch,
            config_maps,
        })
    }
}

fn spec(args: &RunArgs, sources: &[ItemSource]) -> Value {
    // With this policy, the end of a failed job's log is its result, and so outlives its pod.
    let mut container = json!({"name": "job", "image": args.image, "terminationMessagePolicy": "FallbackToLogsOnError"});
    if !args.command.is_empty() {
        container["command"] = json!(args.command);
    }
    if let Some(cpu) = &args.cpu {
        container["resources"]["requests"]["cpu"] = json!(cpu);
    }
    if let Some(memory) = &args.memory {
        container["resources"]["limits"]["memory"] = json!(memory);
    }
    let after: Vec<_> = args
        .after
        .iter()
        .map(|batch| json!({"batch": batch}))
        .collect();
    let max_failed = args.max_failed.as_ref().map(|text| {
        text.parse::<u32>()
            .map_or_else(|_| json!(text), |number| json!(number))
    });
    json!({
        "template": {"spec": {"containers": [container]}},
        "array": {
            "count": args.count,
            "itemsFrom": (!sources.is_empty()).then_some(sources),
            "itemsPerJob": args.items_per_job,
        },
        "maxParallel": args.max_parallel,
        "retry": (args.retries > 0).then(|| json!({"limit": args.retries, "delaySeconds": args.retry_delay.map(|it| it.as_secs().max(1))})),
        "maxFailed": max_failed,
        "trial": args.trial.map(|jobs| json!({"jobs": jobs})),
        "onOutOfMemory": args.max_memory.as_ref().map(|max| json!({"max": max})),
        "after": (!after.is_empty()).then_some(after),
    })
}

/// The words of the file's name, as the start of an object's name.
fn stem(args: &RunArgs) -> String {
    let stem = args
        .from
        .as_ref()
        .and_then(|file| file.file_stem())
        .unwrap_or_default();
    let stem: String = stem
        .to_string_lossy()
        .to_ascii_lowercase()
        .chars()
        .take(STEM_LENGTH)
        .collect();
    let words: Vec<_> = stem
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    if words.is_empty() {
        "batch".into()
    } else {
        words.join("-")
    }
}

/// The text of each ConfigMap. The items of one job stay together.
fn split(items: &[String], items_per_job: usize) -> Result<Vec<String>, Error> {
    let mut texts = Vec::<String>::new();
    for (job, first) in items
        .chunks(items_per_job)
        .zip((0..).step_by(items_per_job))
    {
        let lines: String = job.iter().flat_map(|item| [item, "\n"]).collect();
        if lines.len() > MAX_JOB_BYTES {
            return Err(Error::JobTooLarge(first));
        }
        match texts.last_mut() {
            Some(last) if last.len() + lines.len() <= SOURCE_BYTES => last.push_str(&lines),
            _ => texts.push(lines),
        }
    }
    if texts.len() > MAX_SOURCES {
        return Err(Error::ItemsTooLarge);
    }
    Ok(texts)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::{Cli, Command};

    fn new_batch(flags: &[&str], items: &[String]) -> Result<NewBatch, Error> {
        let Command::Run(args) =
            Cli::parse_from([&["drover", "run", "--image=i"], flags].concat()).command
        else {
            unreachable!()
        };
        NewBatch::new(&args, items, None, ())
    }

    #[test]
    fn the_defaults_retry_and_name_the_batch_after_its_file() {
        let new = new_batch(
            &["--from=in/My Rows (2).txt", "--", "work", "--fast"],
            &["a".into()],
        )
        .unwrap();
        assert!(new.name.starts_with("my-rows-2-"), "{}", new.name);
        let container = json!({"name": "job", "image": "i", "command": ["work", "--fast"], "terminationMessagePolicy": "FallbackToLogsOnError"});
        let source = json!({"configMap": new.config_maps[0]["metadata"]["name"], "key": "items"});
        assert_eq!(
            new.batch["spec"],
            json!({"template": {"spec": {"containers": [container]}}, "array": {"itemsFrom": [source]}, "retry": {"limit": 3}})
        );
    }

    #[test]
    fn items_are_spread_over_config_maps_in_order_and_a_job_has_a_limit() {
        let items: Vec<_> = (0..2000).map(|index| format!("{index:0999}")).collect();
        let new = new_batch(&["--from=a.txt", "--items-per-job=100"], &items).unwrap();
        let texts: Vec<_> = new
            .config_maps
            .iter()
            .map(|it| it["data"][KEY].as_str().unwrap())
            .collect();
        assert_eq!(
            texts
                .iter()
                .map(|text| text.lines().count())
                .collect::<Vec<_>>(),
            [700, 700, 600]
        );
        assert!(texts.concat().lines().eq(&items));
        assert!(matches!(
            new_batch(&["--from=a.txt", "--items-per-job=200"], &items),
            Err(Error::JobTooLarge(0))
        ));
    }
}
