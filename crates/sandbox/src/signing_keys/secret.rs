//! The Secret with the keys that sign the controller's calls to the task executors in pods.
//!
//! Each entry `key-<number>` is a private key, and the highest number is the current one. The
//! controller creates the Secret and never updates it. So if two replicas race, one create succeeds
//! and both replicas read its key. If the Secret is deleted, the controller creates it again with the
//! keys that it has read, because running pods depend on those.

use std::{collections::BTreeMap, time::Duration};

use drover_core::text::error_chain;
use drover_executor::signature::{self, KEY_LENGTH, SigningKey};
use drover_runtime::{Error, Key, from_watcher, with_timeout};
use futures::{FutureExt, StreamExt, stream::BoxStream};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, Client, api::PostParams, runtime::watcher};
use tracing::{debug, info, warn};

use super::keyring::{Keyring, SigningKeys};

const ENTRY_PREFIX: &str = "key-";
const CREATE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many transient failures in a row are logged without a warning.
const QUIET_FAILURES: u32 = 5;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// Returns once `keys` has the stored keys, and then keeps it up to date in the background.
pub(super) async fn follow(
    client: Client,
    name: Key,
    is_dry_run: bool,
    keys: SigningKeys,
) -> Result<(), Error> {
    let api = Api::namespaced(client, name.namespace());
    let versions = watcher::watch_object(api.clone(), name.name()).boxed();
    let mut watch = SecretWatch {
        api,
        name,
        is_dry_run,
        versions,
        is_missing: false,
        entries: None,
        failures: 0,
        keys,
    };
    while let Err(error) = watch.load_next_version().await {
        if is_permanent(&error) {
            return Err(error);
        }
        watch.wait_after(&error).await;
    }
    tokio::spawn(async move {
        loop {
            if let Err(error) = watch.load_next_version().await {
                watch.wait_after(&error).await;
            }
        }
    });
    Ok(())
}

/// Whether a retry cannot help.
fn is_permanent(error: &Error) -> bool {
    let Error::Refused { cause, .. } = error else {
        return true;
    };
    matches!(&**cause, kube::Error::Api(status) if matches!(status.code, 400..=405 | 422))
}

type Entries = BTreeMap<String, ByteString>;

struct SecretWatch {
    api: Api<Secret>,
    name: Key,
    is_dry_run: bool,
    versions: BoxStream<'static, watcher::Result<Option<Secret>>>,
    /// Whether the Secret has yet to be created.
    is_missing: bool,
    /// The entries that were read last.
    entries: Option<Entries>,
    failures: u32,
    keys: SigningKeys,
}

impl SecretWatch {
    async fn load_next_version(&mut self) -> Result<(), Error> {
        let secret = self.next_version().await?;
        self.failures = 0;
        if self.keys.replace(keyring(&self.name, &secret)?) {
            let current = self.keys.get().current.clone();
            info!(secret = %self.name, current, "read the keys that sign calls to task executors");
        }
        self.entries = secret.data;
        Ok(())
    }

    async fn next_version(&mut self) -> Result<Secret, Error> {
        loop {
            // A version that has arrived is read before a create is tried, because the create may
            // be refused for ever.
            let version = if self.is_missing {
                self.versions.next().now_or_never()
            } else {
                Some(self.versions.next().await)
            };
            if let Some(version) = version {
                let version = version.ok_or_else(|| Error::Internal("a watch has ended".into()))?;
                let secret =
                    version.map_err(|error| self.refused("list and watch", from_watcher(error)))?;
                self.is_missing = secret.is_none();
                if let Some(secret) = secret {
                    return Ok(secret);
                }
                continue;
            }
            let secret = new_secret(&self.name, self.entries.clone())?;
            // In a dry run, the client would log the private key.
            if self.is_dry_run {
                let (namespace, name) = (self.name.namespace(), self.name.name());
                info!(resource = "secrets", namespace, name, "would create");
                self.is_missing = false;
                return Ok(secret);
            }
            if self.entries.is_some() {
                warn!(secret = %self.name, "the Secret was deleted; creating it again with the same keys");
            }
            self.create(&secret).await?;
            self.is_missing = false;
        }
    }

    async fn create(&mut self, secret: &Secret) -> Result<(), Error> {
        let params = PostParams::default();
        match with_timeout(CREATE_TIMEOUT, self.api.create(&params, secret)).await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            Err(error) => Err(self.refused("create", error)),
        }
    }

    fn refused(&self, verb: &str, cause: kube::Error) -> Error {
        let action = format!(
            "{verb} the Secret {}, whose keys sign calls to task executors (see --executor-key-namespace)",
            self.name
        );
        Error::Refused {
            action,
            cause: Box::new(cause),
        }
    }

    /// Logs `error` and backs off. The keys that were read last stay in use meanwhile.
    async fn wait_after(&mut self, error: &Error) {
        // A watch that breaks usually recovers by itself, so the first failures give no warning.
        let is_serious = is_permanent(error) || self.failures == QUIET_FAILURES;
        let error = error_chain(error);
        if is_serious {
            warn!(
                error,
                "cannot read the signing keys; any that were read stay in use"
            );
        } else {
            debug!(error, "cannot read the signing keys; retrying");
        }
        tokio::time::sleep((FIRST_RETRY * (1 << self.failures.min(6))).min(LONGEST_RETRY)).await;
        self.failures = self.failures.saturating_add(1);
    }
}

fn new_secret(name: &Key, entries: Option<Entries>) -> Result<Secret, Error> {
    let key =
        signature::random::<KEY_LENGTH>().map_err(|error| Error::Internal(error.to_string()))?;
    let first_entry = (format!("{ENTRY_PREFIX}1"), ByteString(key.into()));
    let mut secret = Secret::default();
    secret.metadata.name = Some(name.name().to_owned());
    secret.data = entries.or(Some([first_entry].into()));
    Ok(secret)
}

/// A malformed entry is left out, so that a mistake during a rotation does not stop the controller.
fn keyring(name: &Key, secret: &Secret) -> Result<Keyring, Error> {
    let rule = format!("an entry must be named {ENTRY_PREFIX}<number> and hold {KEY_LENGTH} bytes");
    let (mut keys, mut malformed) = (BTreeMap::new(), Vec::new());
    for (entry, bytes) in secret.data.iter().flatten() {
        let suffix = entry.strip_prefix(ENTRY_PREFIX);
        let number = suffix.and_then(|suffix| suffix.parse::<u64>().ok());
        match number.zip(SigningKey::new(&bytes.0)) {
            Some((number, key)) => drop(keys.insert((number, entry), key)),
            None => malformed.push(entry),
        }
    }
    if keys.is_empty() {
        let message = format!("the Secret {name} has no key: {rule}");
        return Err(Error::Configuration(message));
    }
    if !malformed.is_empty() {
        warn!(secret = %name, entries = ?malformed, "ignoring entries: {rule}");
    }
    Ok(Keyring::new(name.to_string(), keys.into_values()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(entries: &[(&str, &[u8])]) -> Result<Keyring, Error> {
        let data = entries
            .iter()
            .map(|(entry, bytes)| (entry.to_string(), ByteString(bytes.to_vec())));
        keyring(
            &Key::new("ns", "keys"),
            &Secret {
                data: Some(data.collect()),
                ..Secret::default()
            },
        )
    }

    #[test]
    fn the_well_formed_entry_with_the_highest_number_is_current() {
        let entries: [(_, &[u8]); 4] = [
            ("key-9", &[1; 32]),
            ("key-10", &[2; 32]),
            ("key-11", &[3; 31]),
            ("other", &[4; 32]),
        ];
        let keyring = read(&entries).unwrap();
        assert_eq!(
            keyring.current,
            SigningKey::new(&[2; 32]).unwrap().public_key()
        );
        assert_eq!(keyring.by_public_key.len(), 2);
        assert!(
            read(&entries[2..])
                .err()
                .unwrap()
                .to_string()
                .starts_with("the Secret ns/keys has no key")
        );
    }
}
