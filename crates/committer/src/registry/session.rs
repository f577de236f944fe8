//! A session with a registry: the TLS settings, and Basic and Bearer authentication.

use std::{net::IpAddr, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use http_auth::ChallengeRef;
use parking_lot::Mutex;
use reqwest::{
    Client, Method, RequestBuilder, Response, StatusCode, Url,
    header::{AUTHORIZATION, WWW_AUTHENTICATE},
};

use super::{Error, Login, Reference, RegistryAccess, error::read_json, tls};
use crate::error::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum wait for a response, or for an upload to make progress.
pub(super) const TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 30 });

pub(super) struct Session {
    client: Client,
    /// The base URL of the API, which ends in `/v2/`.
    pub(super) root: Url,
    /// The `Authorization` header for registries with Basic authentication and for token services.
    basic: Option<String>,
    /// The refresh token that the token service takes in place of a password.
    identity_token: Option<String>,
    /// The `Authorization` header that was obtained for the last challenge.
    authorization: Mutex<Option<String>>,
}

impl Session {
    pub(super) async fn open(
        reference: &Reference,
        access: &RegistryAccess,
        login: Option<&Login>,
    ) -> Result<Self, Error> {
        let client = client(reference, access)?;
        let root = |scheme| {
            Url::parse(&format!("{scheme}://{}/v2/", reference.address()))
                .map_err(|_| Error::Protocol("has no usable address"))
        };
        let uses_plain_http = access.insecure
            && client
                .get(root("https")?)
                .timeout(TIMEOUT)
                .send()
                .await
                .is_err();
        let (basic, identity_token) = match login {
            Some(Login::Password(pair)) => (Some(format!("Basic {}", STANDARD.encode(pair))), None),
            Some(Login::IdentityToken(token)) => (None, Some(token.clone())),
            None => (None, None),
        };
        Ok(Self {
            client,
            root: root(if uses_plain_http { "http" } else { "https" })?,
            basic,
            identity_token,
            authorization: Mutex::default(),
        })
    }

    /// Returns an anonymous session with the same registry.
    pub(super) fn without_credentials(&self) -> Self {
        Self {
            client: self.client.clone(),
            root: self.root.clone(),
            basic: None,
            identity_token: None,
            authorization: Mutex::default(),
        }
    }

    /// Sends a request, and resends it once if the registry responds with an authentication
    /// challenge, as it does when a token expires. `customize` adds the body, and may replace the
    /// timeout.
    pub(super) async fn send(
        &self,
        method: Method,
        url: &Url,
        scopes: &[String],
        customize: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Error> {
        // An upload may go to a separate storage service, which must not see the credentials.
        let is_registry = |url: &Url| url.origin() == self.root.origin();
        let attempt = || {
            let authorization = if is_registry(url) {
                self.authorization.lock().clone()
            } else {
                None
            };
            customize(self.request(method.clone(), url.clone(), authorization.as_deref())).send()
        };
        let is_challenge = |response: &Response| {
            response.status() == StatusCode::UNAUTHORIZED && is_registry(response.url())
        };
        let response = attempt().await?;
        if !is_challenge(&response) {
            return Ok(response);
        }
        let authorization = self.authenticate(&response, scopes).await?;
        *self.authorization.lock() = Some(authorization);
        let response = attempt().await?;
        if is_challenge(&response) {
            Err(self.auth_error())
        } else {
            Ok(response)
        }
    }

    fn request(&self, method: Method, url: Url, authorization: Option<&str>) -> RequestBuilder {
        let request = self.client.request(method, url).timeout(TIMEOUT);
        match authorization {
            Some(value) => request.header(AUTHORIZATION, value),
            None => request,
        }
    }

    /// Returns the `Authorization` header that answers the challenge in a 401 response.
    async fn authenticate(&self, response: &Response, scopes: &[String]) -> Result<String, Error> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).into_iter();
        let mut challenges = headers
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten();
        match challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer")) {
            Some(challenge) => self.token(&challenge, scopes).await,
            None => self.basic.clone().ok_or(Error::CredentialsRequired),
        }
    }

    async fn token(
        &self,
        challenge: &ChallengeRef<'_>,
        scopes: &[String],
    ) -> Result<String, Error> {
        let parameter = |name| {
            let found = challenge
                .params
                .iter()
                .find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let mut url = realm.ok_or(Error::Protocol("names no token service"))?;
        let service = parameter("service").map(|service| ("service", service));
        let request = if let Some(token) = &self.identity_token {
            let mut form = vec![
                ("grant_type", "refresh_token".to_owned()),
                ("refresh_token", token.clone()),
                ("client_id", "drover".to_owned()),
                ("scope", scopes.join(" ")),
            ];
            form.extend(service);
            self.request(Method::POST, url, None).form(&form)
        } else {
            url.query_pairs_mut()
                .extend_pairs(service)
                .extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
            self.request(Method::GET, url, self.basic.as_deref())
        };
        let response = request.send().await?;
        match response.status() {
            StatusCode::OK => {
                let body = read_json(response).await?;
                let token = ["token", "access_token"]
                    .iter()
                    .find_map(|key| body[key].as_str().filter(|token| !token.is_empty()));
                Ok(format!(
                    "Bearer {}",
                    token.ok_or(Error::Protocol("gave no token"))?
                ))
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.auth_error()),
            status => Err(Error::Status(status, " to the request for a token".into())
                .with_retry_after(response.headers())),
        }
    }

    fn auth_error(&self) -> Error {
        if self.basic.is_some() || self.identity_token.is_some() {
            Error::CredentialsRejected
        } else {
            Error::CredentialsRequired
        }
    }
}

fn client(reference: &Reference, access: &RegistryAccess) -> Result<Client, Error> {
    // This call fails only if the process already has a default provider.
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but it is what the controllers use"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let unusable = |error: &(dyn std::error::Error + 'static)| {
        Error::Certificate(format!("unusable ca.crt: {}", root_cause(error)))
    };
    let mut builder = Client::builder()
        .user_agent(concat!(
            "drover-image-committer/",
            env!("CARGO_PKG_VERSION")
        ))
        .connect_timeout(CONNECT_TIMEOUT)
        // This setting also applies to redirects, uploads and token services.
        .https_only(!access.insecure);
    builder = if access.insecure {
        builder.tls_danger_accept_invalid_certs(true)
    } else {
        builder.tls_backend_preconfigured(
            tls::config(&access.ca_certificates).map_err(|error| unusable(&error))?,
        )
    };
    let host = reference.host_name();
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        builder = builder.no_proxy();
    }
    builder.build().map_err(|error| unusable(&error))
}
