//! Finds the login for a registry as Docker does, through a credential helper if one is configured.

use std::{fs::File, path::Path};

use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};
use drover_committer::Login;

use crate::Error;

/// Docker stores the login for Docker Hub under this name.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
/// A helper prints this, and fails, if it has no login for the registry.
const NOT_FOUND: &str = "credentials not found";

/// Returns the login that `config.json` in `directory` gives for the registry of the image `name`.
pub(crate) fn for_image(name: &str, directory: &Path) -> Result<Option<Login>, Error> {
    let Ok(config) = File::open(directory.join("config.json")) else {
        return Ok(None);
    };
    let server = server(name);
    let failed = |cause: String| Err(Error::Login(server.to_owned(), cause));
    match get_credential_from_reader(config, server) {
        Ok(DockerCredential::IdentityToken(token)) => Ok(Some(Login::IdentityToken(token))),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(Some(Login::Password(format!("{user}:{password}").into())))
        }
        Err(CredentialRetrievalError::HelperFailure { stdout, .. })
            if stdout.contains(NOT_FOUND) =>
        {
            Ok(None)
        }
        Err(CredentialRetrievalError::HelperFailure {
            helper,
            stdout,
            stderr,
        }) => failed(format!("{helper}: {}", format!("{stdout}{stderr}").trim())),
        Err(CredentialRetrievalError::HelperCommunicationError) => {
            failed("the program docker-credential-… that config.json names is not on PATH".into())
        }
        Err(error @ CredentialRetrievalError::MalformedHelperResponse) => failed(error.to_string()),
        // No helper applies. The push reads `auths` itself, and names any fault in the file.
        Err(_) => Ok(None),
    }
}

fn server(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        _ => DOCKER_HUB,
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, os::unix::fs::PermissionsExt, process::Command};

    use super::*;

    const HELPER: &str = r#"#!/bin/sh
read -r server
case $server in
  password.test) echo '{"Username": "u", "Secret": "p"}' ;;
  https://index.docker.io/v1/) echo '{"Username": "<token>", "Secret": "t"}' ;;
  locked.test) echo 'the keychain is locked'; exit 1 ;;
  *) echo 'credentials not found in native keychain'; exit 1 ;;
esac
"#;
    const CONFIG: &str = r#"{"credsStore": "mock", "credHelpers": {"other.test": "absent"}, "auths": {"password.test": {}}}"#;

    /// The test runs itself again, because only a new process can have the helper on its `PATH`.
    #[test]
    fn a_login_comes_from_the_credential_helper() {
        let Some(directory) =
            env::var_os("DOCKER_CONFIG").filter(|it| Some(it) == env::var_os("PATH").as_ref())
        else {
            let directory = tempfile::tempdir().unwrap();
            let helper = directory.path().join("docker-credential-mock");
            fs::write(&helper, HELPER).unwrap();
            fs::set_permissions(&helper, fs::Permissions::from_mode(0o755)).unwrap();
            fs::write(directory.path().join("config.json"), CONFIG).unwrap();
            let mut rerun = Command::new(env::current_exe().unwrap());
            rerun.arg("a_login_comes_from_the_credential_helper");
            rerun.envs(["PATH", "DOCKER_CONFIG"].map(|name| (name, directory.path())));
            let stdout = String::from_utf8(rerun.output().unwrap().stdout).unwrap();
            assert!(stdout.contains("ok. 1 passed"), "{stdout}");
            return;
        };
        let login = |image| for_image(image, directory.as_ref()).map_err(|error| error.to_string());
        assert!(login("password.test/a:1") == Ok(Some(Login::Password(b"u:p".into()))));
        assert!(login("me/a:1") == Ok(Some(Login::IdentityToken("t".into()))));
        assert!(login("localhost:5000/a:1") == Ok(None));
        assert!(
            login("locked.test/a").is_err_and(|it| it.ends_with("mock: the keychain is locked"))
        );
        assert!(login("other.test/a").is_err_and(|it| it.ends_with("is not on PATH")));
    }
}
