//! The `run` command, which creates a batch from the items of a file.

use std::{path::Path, time::Duration};

use drover_api::batch::{ITEM_VARIABLE, ItemFormat, field_variable, item_fields};
use drover_core::text::{error_chain, shorten};
use jiff::Timestamp;
use serde_json::json;

use super::wait;
use crate::{
    cli::{Format, RunArgs},
    cluster::Cluster,
    connection::Connection,
    error::Error,
    input,
    items::{self, CsvOptions, FileFormat},
    kind::Kind,
    new_batch::NewBatch,
    object::Object,
    target, terminal,
};

/// How much of the first item is shown.
const SHOWN_BYTES: usize = 200;

pub(super) async fn run(
    connection: &Connection,
    args: &RunArgs,
    output: Option<Format>,
) -> Result<(), Error> {
    for name in args.name.iter().chain(&args.after) {
        target::validate_name("name", name)?;
    }
    let (items, format) = match &args.from {
        Some(file) => read_items(file, args)?,
        None => (Vec::new(), None),
    };
    let new = NewBatch::new(args, &items, format, (!args.dry_run).then(Timestamp::now))?;
    terminal::note(&describe_items(args, &items, format));
    if let Some(first) = items.first() {
        terminal::note(&format!("item 0 is {}", shorten(first, SHOWN_BYTES)));
    }
    if args.dry_run {
        let Some(format) = output else {
            return terminal::print(&format!(
                "{}/{} created (dry run)\n",
                Kind::RadixBatch,
                new.name
            ));
        };
        let mut objects = new.config_maps;
        objects.push(new.batch);
        if let Some(namespace) = &connection.namespace {
            objects
                .iter_mut()
                .for_each(|object| object["metadata"]["namespace"] = json!(namespace));
        }
        return terminal::print_as(
            format,
            &json!({"apiVersion": "v1", "kind": "List", "items": objects}),
        );
    }

    let cluster = Cluster::connect(connection)?;
    let batch = create(&cluster, new).await?;
    match output {
        Some(_) if args.wait => {}
        Some(format) => terminal::print_as(format, &batch.json)?,
        None => terminal::print(&format!("{} created\n", batch.target()))?,
    }
    if args.wait {
        wait::run(
            &cluster,
            &batch.target(),
            wait::Until::Done,
            Duration::ZERO,
            output,
        )
        .await?;
    }
    Ok(())
}

fn read_items(path: &Path, args: &RunArgs) -> Result<(Vec<String>, Option<ItemFormat>), Error> {
    let file = || input::name(path);
    let format = args
        .format
        .or(FileFormat::of_name(path))
        .ok_or_else(|| Error::UnknownFormat(file()))?;
    let bytes = input::read(path)?;
    if format != FileFormat::Csv
        && (args.delimiter.is_some() || args.header || !args.columns.is_empty())
    {
        return Err(Error::NotCsv(file()));
    }
    let is_tsv = path
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("tsv"));
    let options = CsvOptions {
        delimiter: args.delimiter.or(is_tsv.then_some(b'\t')),
        columns: args.columns.clone(),
        has_header: args.header,
    };
    let items = items::parse(&bytes, format, &options).map_err(|source| Error::Items {
        file: file(),
        source,
    })?;
    Ok((items, format.item_format()))
}

/// Says how the file was read, so that the user sees a wrong header at once.
fn describe_items(args: &RunArgs, items: &[String], format: Option<ItemFormat>) -> String {
    let input = match items.first() {
        _ if args.items_per_job > Some(1) && items.is_empty() => {
            "DROVER_INDEX and DROVER_LAST_INDEX".to_owned()
        }
        _ if args.items_per_job > Some(1) => {
            "its items as the lines of /mnt/payload/payload".to_owned()
        }
        None => "DROVER_INDEX".to_owned(),
        Some(first) => {
            let fields = format
                .and_then(|_| item_fields(first).ok())
                .unwrap_or_default();
            let variables = fields
                .iter()
                .map(|(name, _)| format!(", {}", field_variable(name)));
            format!(
                "DROVER_INDEX, {ITEM_VARIABLE}{}",
                variables.collect::<String>()
            )
        }
    };
    match args.count.map_or(items.len(), |count| count as usize) {
        1 => format!("1 item; its job gets {input}"),
        count => format!("{count} items; each job gets {input}"),
    }
}

/// Creates the batch first, so that it owns each ConfigMap from the start. No job starts until all of them exist.
async fn create(cluster: &Cluster, new: NewBatch) -> Result<Object, Error> {
    let batch = cluster.create(Kind::RadixBatch, &new.batch).await?;
    for mut config_map in new.config_maps {
        config_map["metadata"]["ownerReferences"] = json!([batch.owner_reference()]);
        if let Err(error) = cluster.create(Kind::ConfigMap, &config_map).await {
            if let Err(error) = cluster.delete(&batch).await {
                terminal::warn(&error_chain(&error));
            }
            return Err(error);
        }
    }
    Ok(batch)
}
