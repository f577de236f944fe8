//! Loads the credentials for pushing images. They are mounted from a Secret, the push Secret, which
//! is an image pull secret. Its `.dockerconfigjson` is mounted as `config.json`, and it may also
//! hold a `ca.crt`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::Deserialize;

use super::reference::{Reference, canonical_host};
use crate::error::root_cause;

/// The options that say where the credentials are, and how strictly they are used.
#[derive(Debug)]
pub(crate) struct Settings {
    /// The directory at which the push Secret is mounted.
    pub(crate) directory: PathBuf,
    /// Whether unverified TLS and plain HTTP are allowed.
    pub(crate) insecure: bool,
    /// Whether a missing `config.json` is an error.
    pub(crate) needs_credentials: bool,
}

/// An error in the push Secret. The messages never include a parser's error, which could quote the
/// file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CredentialsError {
    #[error("the push Secret is missing or lacks the key .dockerconfigjson: {}: {}", .0.display(), .1)]
    Missing(PathBuf, String),
    #[error("the push Secret's .dockerconfigjson is malformed at line {line}, column {column}")]
    Malformed { line: usize, column: usize },
    #[error("the push Secret's `auth` for {0} is not the base64 of user:password")]
    BadAuth(String),
    #[error("{} is not a readable file of PEM certificates", .0.display())]
    BadCaFile(PathBuf),
}

/// The credentials and TLS settings for registries. The type does not implement `Debug`, so that it
/// cannot be logged.
#[derive(Default)]
pub(crate) struct RegistryAccess {
    pub(super) insecure: bool,
    pub(super) ca_certificates: Vec<CertificateDer<'static>>,
    pub(super) auths: BTreeMap<String, AuthEntry>,
    /// A login that wins over `auths`.
    pub(crate) given_login: Option<Login>,
}

#[derive(Default, Deserialize)]
struct DockerConfig {
    auths: Option<BTreeMap<String, AuthEntry>>,
}

/// The credentials for one registry. The type does not implement `Debug`, so that it cannot be logged.
#[derive(Clone, Eq, PartialEq)]
pub enum Login {
    /// The bytes of `user:password`.
    Password(Vec<u8>),
    /// An OAuth 2 refresh token, as `az acr login` stores it.
    IdentityToken(String),
}

#[derive(Deserialize)]
pub(super) struct AuthEntry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

impl Settings {
    pub(crate) fn load(&self) -> Result<RegistryAccess, CredentialsError> {
        let path = self.directory.join("config.json");
        let file: DockerConfig = match fs::read(&path) {
            Ok(text) => {
                serde_json::from_slice(&text).map_err(|error| CredentialsError::Malformed {
                    line: error.line(),
                    column: error.column(),
                })?
            }
            Err(error) if self.needs_credentials => {
                return Err(CredentialsError::Missing(path, root_cause(&error)));
            }
            Err(error) => {
                tracing::info!(
                    "Pushing without credentials: {}: {}",
                    path.display(),
                    root_cause(&error)
                );
                DockerConfig::default()
            }
        };
        let ca_certificates = read_ca_certificates(&self.directory.join("ca.crt"))?;
        Ok(RegistryAccess {
            insecure: self.insecure,
            ca_certificates,
            auths: file.auths.unwrap_or_default(),
            given_login: None,
        })
    }
}

fn read_ca_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, CredentialsError> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let certificates = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .ok();
    certificates
        .filter(|all| !all.is_empty())
        .ok_or_else(|| CredentialsError::BadCaFile(path.to_owned()))
}

impl RegistryAccess {
    /// Returns the login for a repository, from the entry for its host whose path matches best.
    pub(super) fn login(&self, reference: &Reference) -> Result<Option<Login>, CredentialsError> {
        if self.given_login.is_some() {
            return Ok(self.given_login.clone());
        }
        let non_empty = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        let entries = self.auths.iter().filter(|(_, entry)| {
            non_empty(&entry.auth)
                .or(non_empty(&entry.username))
                .or(non_empty(&entry.identitytoken))
                .is_some()
        });
        let best = entries
            .filter_map(|(key, entry)| Some((match_score(key, reference)?, entry)))
            .max_by_key(|(match_score, _)| *match_score);
        let Some((_, entry)) = best else {
            return Ok(None);
        };
        if let Some(token) = non_empty(&entry.identitytoken) {
            return Ok(Some(Login::IdentityToken(token)));
        }
        match non_empty(&entry.auth) {
            Some(auth) => {
                let login = STANDARD_NO_PAD
                    .decode(auth.replace(['=', '\n', '\r', ' '], ""))
                    .ok();
                let login = login.filter(|login| login.contains(&b':'));
                login
                    .map(|login| Some(Login::Password(login)))
                    .ok_or_else(|| CredentialsError::BadAuth(reference.host.clone()))
            }
            None => {
                let parts = [&entry.username, &entry.password]
                    .map(|part| part.as_deref().unwrap_or_default());
                Ok(Some(Login::Password(parts.join(":").into_bytes())))
            }
        }
    }
}

/// Scores how well a key of `auths` matches. Returns `None` for another host, 0 for another path on
/// the same host, and more for a longer matching prefix.
fn match_score(key: &str, reference: &Reference) -> Option<usize> {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let components = path
        .split('/')
        .filter(|component| !component.is_empty())
        .skip_while(|component| matches!(*component, "v1" | "v2"));
    let prefix: String = components
        .map(|component| format!("{component}/"))
        .collect();
    let is_prefix = format!("{}/", reference.repository).starts_with(&prefix);
    let is_same_host =
        canonical_host(host).trim_end_matches(":443") == reference.host.trim_end_matches(":443");
    if !is_same_host {
        return None;
    }
    Some(if is_prefix { 1 + prefix.len() } else { 0 })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const REQUIRED: bool = true;
    const OPTIONAL: bool = false;

    fn load(files: &[(&str, &str)], needs_credentials: bool) -> Result<RegistryAccess, String> {
        let directory = tempfile::tempdir().unwrap();
        files
            .iter()
            .for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
        let settings = Settings {
            directory: directory.path().into(),
            insecure: false,
            needs_credentials,
        };
        settings.load().map_err(|error| error.to_string())
    }

    #[test]
    fn chooses_the_entry_that_fits_best() {
        let user = |name| json!({"username": name, "password": "p"});
        let auths = json!({"auths": {
            "https://index.docker.io/v1/": user("hub"),
            "r.example": user("host"),
            "https://r.example/team": user("team"),
            "r.example/empty": {},
            "r.example:5000": {"auth": "YTpiOmM=", "username": "unused"},
            "http://s.example/elsewhere": user("only"),
        }});
        let access = load(&[("config.json", &auths.to_string())], REQUIRED).unwrap();
        for (image, expected) in [
            ("me/a", Some("hub:p")),
            ("r.example/teams/a", Some("host:p")),
            ("r.example:443/empty/a", Some("host:p")),
            ("r.example/team/a", Some("team:p")),
            ("r.example:5000/a", Some("a:b:c")),
            ("s.example/a", Some("only:p")),
            ("r.example:5001/a", None),
            ("r.example.org/a", None),
        ] {
            let login = access.login(&Reference::parse(image).unwrap()).unwrap();
            let expected = expected.map(|text| Login::Password(text.into()));
            assert!(login == expected, "{image}");
        }
    }

    #[test]
    fn a_missing_file_is_an_error_only_if_credentials_are_required() {
        assert!(load(&[], OPTIONAL).is_ok());
        let message = load(&[], REQUIRED).err().unwrap();
        assert!(
            message.starts_with("the push Secret is missing or lacks the key .dockerconfigjson"),
            "{message}"
        );
    }

    #[test]
    fn refuses_broken_files_without_quoting_them() {
        let message = load(
            &[("config.json", r#"{"auths": {"r.example": "hunter2"}}"#)],
            OPTIONAL,
        )
        .err()
        .unwrap();
        assert!(
            message.contains("malformed at line 1") && !message.contains("hunter2"),
            "{message}"
        );
        assert!(
            load(&[("ca.crt", "text")], OPTIONAL)
                .err()
                .unwrap()
                .contains("PEM")
        );

        let access = load(
            &[(
                "config.json",
                r#"{"auths": {"r.example": {"auth": "hunter2"}}}"#,
            )],
            OPTIONAL,
        )
        .unwrap();
        let message = access
            .login(&Reference::parse("r.example/a").unwrap())
            .err()
            .unwrap()
            .to_string();
        assert!(
            message.contains("not the base64") && !message.contains("hunter2"),
            "{message}"
        );
    }
}
