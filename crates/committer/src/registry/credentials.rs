//! The push Secret: a pull secret's `config.json`, and perhaps a `ca.crt`.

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

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) directory: PathBuf,
    pub(crate) insecure: bool,
    pub(crate) needs_credentials: bool,
}

/// None quotes a parser, which would quote the file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CredentialsError {
    #[error("the push Secret is missing or lacks the key .dockerconfigjson: {}: {}", .0.display(), .1)]
    Missing(PathBuf, String),
    #[error("the push Secret's .dockerconfigjson is malformed at line {line}, column {column}")]
    Malformed { line: usize, column: usize },
    #[error("the push Secret's `auth` for {0} is not the base64 of user:password")]
    BadAuth(String),
    #[error("{} is not a readable file of PEM certificates", .0.display())]
    BadAuthority(PathBuf),
}

/// How to reach registries. It is not `Debug`, so that it cannot get into a log.
#[derive(Default)]
pub(crate) struct Access {
    pub(super) insecure: bool,
    pub(super) authorities: Vec<CertificateDer<'static>>,
    pub(super) auths: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
struct File {
    auths: Option<BTreeMap<String, Entry>>,
}

#[derive(Deserialize)]
pub(super) struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

impl Settings {
    pub(crate) fn load(&self) -> Result<Access, CredentialsError> {
        let path = self.directory.join("config.json");
        let file: File = match fs::read(&path) {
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
                File::default()
            }
        };
        let authorities = authorities(&self.directory.join("ca.crt"))?;
        Ok(Access {
            insecure: self.insecure,
            authorities,
            auths: file.auths.unwrap_or_default(),
        })
    }
}

fn authorities(path: &Path) -> Result<Vec<CertificateDer<'static>>, CredentialsError> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let certificates = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .ok();
    certificates
        .filter(|all| !all.is_empty())
        .ok_or_else(|| CredentialsError::BadAuthority(path.to_owned()))
}

impl Access {
    /// The `user:password` for a repository: of its host's entries, the one whose path fits best.
    pub(super) fn login(&self, reference: &Reference) -> Result<Option<Vec<u8>>, CredentialsError> {
        let filled = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        let entries = self
            .auths
            .iter()
            .filter(|(_, entry)| filled(&entry.auth).or(filled(&entry.username)).is_some());
        let best = entries
            .filter_map(|(key, entry)| Some((fit(key, reference)?, entry)))
            .max_by_key(|(fit, _)| *fit);
        let Some((_, entry)) = best else {
            return Ok(None);
        };
        match filled(&entry.auth) {
            Some(auth) => {
                let login = STANDARD_NO_PAD
                    .decode(auth.replace(['=', '\n', '\r', ' '], ""))
                    .ok();
                let login = login.filter(|login| login.contains(&b':'));
                login
                    .map(Some)
                    .ok_or_else(|| CredentialsError::BadAuth(reference.host.clone()))
            }
            None => {
                let parts = [&entry.username, &entry.password]
                    .map(|part| part.as_deref().unwrap_or_default());
                Ok(Some(parts.join(":").into_bytes()))
            }
        }
    }
}

/// Nothing for another host. A path that leads elsewhere fits worst, and a longer prefix better.
fn fit(key: &str, reference: &Reference) -> Option<usize> {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let steps = path
        .split('/')
        .filter(|step| !step.is_empty())
        .skip_while(|step| matches!(*step, "v1" | "v2"));
    let prefix: String = steps.map(|step| format!("{step}/")).collect();
    let leads_here = format!("{}/", reference.repository).starts_with(&prefix);
    let is_same =
        canonical_host(host).trim_end_matches(":443") == reference.host.trim_end_matches(":443");
    is_same.then_some(if leads_here { 1 + prefix.len() } else { 0 })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn load(files: &[(&str, &str)], needs_credentials: bool) -> Result<Access, String> {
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
        let access = load(&[("config.json", &auths.to_string())], true).unwrap();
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
            assert_eq!(login.as_deref(), expected.map(str::as_bytes), "{image}");
        }
    }

    #[test]
    fn misses_the_file_only_when_it_is_required() {
        assert!(load(&[], false).is_ok());
        let said = load(&[], true).err().unwrap();
        assert!(
            said.starts_with("the push Secret is missing or lacks the key .dockerconfigjson"),
            "{said}"
        );
    }

    #[test]
    fn refuses_broken_files_without_quoting_them() {
        let said = load(
            &[("config.json", r#"{"auths": {"r.example": "hunter2"}}"#)],
            false,
        )
        .err()
        .unwrap();
        assert!(
            said.contains("malformed at line 1") && !said.contains("hunter2"),
            "{said}"
        );
        assert!(
            load(&[("ca.crt", "text")], false)
                .err()
                .unwrap()
                .contains("PEM")
        );

        let access = load(
            &[(
                "config.json",
                r#"{"auths": {"r.example": {"auth": "hunter2"}}}"#,
            )],
            false,
        )
        .unwrap();
        let said = access
            .login(&Reference::parse("r.example/a").unwrap())
            .unwrap_err()
            .to_string();
        assert!(
            said.contains("not the base64") && !said.contains("hunter2"),
            "{said}"
        );
    }
}
