//! The validated configuration of a rule that asks a web service.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use drover_core::conditions::Cause;
use drover_runtime::spec::invalid;
use http::{Uri, uri::Authority};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::api::{self, WebhookParameter};

const LONGEST_DURATION: Duration = Duration::from_hours(24);

#[derive(PartialEq)]
pub(crate) struct Webhook {
    pub(crate) endpoint: Endpoint,
    pub(crate) poll: Option<Poll>,
    pub(crate) parameters: Vec<WebhookParameter>,
}

#[derive(PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) url: Uri,
    /// The only authorities to trust. The system's are trusted if this is empty.
    pub(crate) ca_certificates: Vec<CertificateDer<'static>>,
}

#[derive(PartialEq)]
pub(crate) struct Poll {
    pub(crate) endpoint: Endpoint,
    /// The query parameter for the task's ID.
    pub(crate) query_key: String,
    pub(crate) interval: Duration,
    pub(crate) timeout: Duration,
}

impl Webhook {
    pub(super) fn parse(field: &str, webhook: &api::Webhook) -> Result<Self, Cause> {
        let field = format!("{field}.clientConfig");
        let client = webhook
            .client_config
            .as_ref()
            .ok_or_else(|| invalid(&field, "is required"))?;
        let seconds = |value: Option<i64>, default| {
            let positive = value.and_then(|it| it.try_into().ok()).filter(|it| *it > 0);
            Duration::from_secs(positive.unwrap_or(default)).min(LONGEST_DURATION)
        };
        let poll = client.poll.as_ref().map(|poll| {
            let key = Some(&*poll.raw_query_key).filter(|key| !key.is_empty());
            Ok(Poll {
                endpoint: Endpoint::parse(&format!("{field}.poll"), &poll.url, &poll.ca_bundle)?,
                query_key: key.unwrap_or("task-id").to_owned(),
                interval: seconds(poll.interval_seconds, 5),
                timeout: seconds(poll.timeout_seconds, 60),
            })
        });
        Ok(Self {
            endpoint: Endpoint::parse(&field, &client.url, &client.ca_bundle)?,
            poll: poll.transpose()?,
            parameters: webhook.parameters.clone(),
        })
    }

    /// The first host that the webhook would call, and that is not among the `allowed` ones.
    pub(crate) fn forbidden_host(&self, allowed: &[Authority]) -> Option<String> {
        let endpoints = [&self.endpoint]
            .into_iter()
            .chain(self.poll.iter().map(|it| &it.endpoint));
        let mut addresses = endpoints.map(Endpoint::host_and_port);
        let (host, port) = addresses.find(|(host, port)| {
            let matches = |it: &Authority| {
                it.host().eq_ignore_ascii_case(host) && it.port_u16().is_none_or(|it| it == *port)
            };
            !allowed.iter().any(matches)
        })?;
        Some(format!("{host}:{port}"))
    }
}

impl Endpoint {
    fn parse(field: &str, url: &str, ca_bundle: &str) -> Result<Self, Cause> {
        let is_web_url = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.authority().is_some_and(|it| !it.as_str().contains('@'))
        };
        let url = url.parse().ok().filter(is_web_url).ok_or_else(|| {
            invalid(
                &format!("{field}.url"),
                "must be an http or https URL without credentials",
            )
        })?;
        let ca_certificates = certificates(ca_bundle).ok_or_else(|| {
            invalid(
                &format!("{field}.caBundle"),
                "must be PEM certificates in base64",
            )
        })?;
        Ok(Self {
            url,
            ca_certificates,
        })
    }

    fn host_and_port(&self) -> (&str, u16) {
        let default_port = if self.url.scheme_str() == Some("https") {
            443
        } else {
            80
        };
        (
            self.url.host().unwrap_or_default(),
            self.url.port_u16().unwrap_or(default_port),
        )
    }
}

/// A bundle of only white space has no certificates. KusionStack stores a line break as the default.
fn certificates(ca_bundle: &str) -> Option<Vec<CertificateDer<'static>>> {
    let pem = BASE64_STANDARD
        .decode(String::from_iter(ca_bundle.split_whitespace()))
        .ok()?;
    let certificates = CertificateDer::pem_slice_iter(&pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()?;
    (certificates.is_empty() == pem.trim_ascii().is_empty()).then_some(certificates)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(client: Value) -> Result<Webhook, Cause> {
        Webhook::parse(
            "w",
            &serde_json::from_value(json!({"clientConfig": client})).unwrap(),
        )
    }

    #[test]
    fn only_the_listed_hosts_and_ports_are_allowed() {
        let allowed = ["gate.example", "other.example:8443"].map(Authority::from_static);
        for (url, poll, forbidden) in [
            (
                "https://GATE.example:1/a",
                "https://other.example:8443",
                None,
            ),
            (
                "https://gate.example.org",
                "https://gate.example",
                Some("gate.example.org:443"),
            ),
            (
                "http://other.example",
                "https://gate.example",
                Some("other.example:80"),
            ),
            (
                "https://gate.example",
                "https://third.example/gate.example",
                Some("third.example:443"),
            ),
        ] {
            let webhook =
                parse(json!({"url": url, "caBundle": "Cg==", "poll": {"url": poll}})).unwrap();
            assert_eq!(
                webhook.forbidden_host(&allowed).as_deref(),
                forbidden,
                "{url}"
            );
        }
    }

    #[test]
    fn an_unusable_url_or_bundle_is_named() {
        for (client, field) in [
            (json!({"url": "gate.example"}), "w.clientConfig.url"),
            (
                json!({"url": "https://gate.example@other.example"}),
                "w.clientConfig.url",
            ),
            (
                json!({"url": "https://a", "caBundle": "dGV4dA=="}),
                "w.clientConfig.caBundle",
            ),
            (
                json!({"url": "https://a", "poll": {"url": "ftp://a"}}),
                "w.clientConfig.poll.url",
            ),
        ] {
            assert!(
                parse(client).err().unwrap().message.starts_with(field),
                "{field}"
            );
        }
    }
}
