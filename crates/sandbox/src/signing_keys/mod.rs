//! The keys with which the controller signs its calls to task executors. An executor is the program
//! that runs a sandbox's commands in its pod. Pods get only a public key.

pub(crate) mod keyring;
mod secret;

use clap::Args;
use drover_runtime::{Key, Manager, parse_namespace};

use self::keyring::SigningKeys;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Task executors")]
pub(crate) struct KeyOptions {
    /// The Secret with the keys that sign calls to task executors. The controller creates it if it is missing
    #[arg(long, value_name = "NAME", default_value = "drover-executor-keys")]
    executor_key_secret: String,

    /// The namespace of the Secret with the signing keys. Let no tenant create pods or sandboxes there [default: the controller's namespace]
    #[arg(long, value_name = "NAME", value_parser = parse_namespace)]
    executor_key_namespace: Option<String>,
}

/// Watches the Secret. No reconcile starts before the Secret has been read, and the process exits if that
/// is impossible.
pub(crate) fn watch(manager: &mut Manager, options: &KeyOptions) -> SigningKeys {
    let (keys, client) = (SigningKeys::default(), manager.client());
    let namespace = options.executor_key_namespace.as_deref();
    let namespace = namespace.unwrap_or(client.default_namespace());
    let secret = Key::new(namespace, &options.executor_key_secret);
    let is_dry_run = manager.fence().is_dry_run();
    manager.before_reconciling(secret::follow(client, secret, is_dry_run, keys.clone()));
    keys
}
