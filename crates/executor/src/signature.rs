//! The signing of requests by the sandbox controller, and their verification by the executor, the
//! HTTP server that runs commands in a sandbox's pod. Without signatures, anyone who can reach the
//! pod could run a command in it.
//!
//! ```text
//! 401, WWW-Authenticate: Drover-Ed25519 key=<public key>,instance=<random at the executor's start>
//! Authorization: Drover-Ed25519 pod=<UID>,instance=…,expires=<Unix time>,nonce=…,body=<SHA-256>,signature=…
//! ```
//!
//! The signature covers the method, the path and the other fields of the `Authorization` header.
//! The header includes the body's digest, so a request is verified before any of its body is
//! buffered.

use std::{collections::BTreeSet, env, fmt};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use jiff::Timestamp;
use parking_lot::Mutex;
use ring::{
    digest::{SHA256, digest},
    rand::{SecureRandom, SystemRandom},
    signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey},
};

use crate::Error;

/// The environment variable that holds the controller's public key.
pub const PUBLIC_KEY_VARIABLE: &str = "DROVER_EXECUTOR_PUBLIC_KEY";
/// The environment variable that holds the UID of the executor's pod.
pub const POD_UID_VARIABLE: &str = "DROVER_POD_UID";
/// The length in bytes of a private or public key.
pub const KEY_LENGTH: usize = 32;

const SCHEME: &str = "Drover-Ed25519";
/// The number of seconds for which a signature is valid. It is also the allowed clock skew.
const VALIDITY_SECONDS: i64 = 300;

/// The operating system cannot provide random numbers.
#[derive(Debug, thiserror::Error)]
#[error("the operating system gives no random numbers")]
pub struct RandomError;

/// Returns cryptographically secure random bytes.
pub fn random<const N: usize>() -> Result<[u8; N], RandomError> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|_| RandomError)
}

/// The content of the `WWW-Authenticate` header that an executor sends with a 401.
#[derive(Clone, Debug, PartialEq)]
pub struct Challenge {
    public_key: String,
    /// A random ID of the executor's process. It changes at each start, because a new process does
    /// not know which requests the previous one served.
    instance: String,
}

impl Challenge {
    /// Parses a `WWW-Authenticate` header.
    pub fn parse(header: &str) -> Option<Self> {
        let [public_key, instance] = parse_fields(header, ["key", "instance"])?.map(str::to_owned);
        Some(Self {
            public_key,
            instance,
        })
    }

    /// Returns the key with which the executor verifies requests.
    pub fn public_key(&self) -> &str {
        &self.public_key
    }
}

impl fmt::Display for Challenge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{SCHEME} key={},instance={}",
            self.public_key, self.instance
        )
    }
}

/// Returns the values of a header that has exactly these fields, in this order.
fn parse_fields<'a, const N: usize>(header: &'a str, names: [&str; N]) -> Option<[&'a str; N]> {
    let mut rest = header.strip_prefix(SCHEME)?.strip_prefix(' ')?.split(',');
    let mut values = [""; N];
    for (value, name) in values.iter_mut().zip(names) {
        *value = rest.next()?.strip_prefix(name)?.strip_prefix('=')?;
    }
    // The controller signs the `instance` value that the pod sends, so a value must not be able to
    // inject another field.
    let is_token = |value: &&str| {
        value.len() <= 128
            && value
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (rest.next().is_none() && values.iter().all(is_token)).then_some(values)
}

/// An HTTP request to be signed.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The UID of the pod to which the request is sent.
    pub pod: &'a str,
    /// The HTTP method.
    pub method: &'a str,
    /// The path, with any query.
    pub path: &'a str,
    /// The body.
    pub body: &'a [u8],
}

/// A controller's private key.
pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// Creates a key from any [`KEY_LENGTH`] bytes.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        Ed25519KeyPair::from_seed_unchecked(bytes).ok().map(Self)
    }

    /// Returns the value for [`PUBLIC_KEY_VARIABLE`].
    pub fn public_key(&self) -> String {
        BASE64.encode(self.0.public_key())
    }

    /// Returns an `Authorization` header for `call`. The executor that sent `challenge` accepts it
    /// once.
    pub fn sign(
        &self,
        call: Call<'_>,
        challenge: &Challenge,
        now: Timestamp,
    ) -> Result<String, RandomError> {
        let signed_fields = format!(
            "{SCHEME} pod={},instance={},expires={},nonce={},body={}",
            call.pod,
            challenge.instance,
            now.as_second() + VALIDITY_SECONDS,
            u64::from_le_bytes(random()?),
            body_digest(call.body),
        );
        let signature = self
            .0
            .sign(signed_text(call.method, call.path, &signed_fields).as_bytes());
        Ok(format!(
            "{signed_fields},signature={}",
            BASE64.encode(signature)
        ))
    }
}

fn signed_text(method: &str, path: &str, signed_fields: &str) -> String {
    format!("{method}\n{path}\n{signed_fields}")
}

fn body_digest(body: &[u8]) -> String {
    BASE64.encode(digest(&SHA256, body))
}

/// The reason why a request fails authentication.
#[derive(Debug, thiserror::Error)]
pub(crate) enum AuthError {
    #[error("the call is not signed, and this executor serves only its sandbox controller")]
    Unsigned,
    #[error("the call's signature is not valid for this pod's key")]
    BadSignature,
    #[error("the call was signed for another pod")]
    OtherPod,
    #[error("the call was signed before this executor started")]
    OtherInstance,
    #[error(
        "the call was signed {} s {} by this node's clock; the clocks of the controller and the node may \
         differ by at most {VALIDITY_SECONDS} s",
        .0.unsigned_abs(),
        if *.0 > 0 { "ago" } else { "in the future" }
    )]
    ClockSkew(i64),
    #[error("the call has been served before")]
    Replayed,
    #[error("the body is not the one that was signed")]
    OtherBody,
}

/// The digest that the body of a signed request must have.
pub(crate) struct SignedBody(String);

impl SignedBody {
    pub(crate) fn check(&self, body: &[u8]) -> Result<(), AuthError> {
        if self.0 == body_digest(body) {
            Ok(())
        } else {
            Err(AuthError::OtherBody)
        }
    }
}

/// Verifies the requests to one executor.
pub(crate) struct Verifier {
    key: UnparsedPublicKey<Vec<u8>>,
    pod: String,
    challenge: Challenge,
    /// The expiry time and nonce of each accepted request that has not expired, for detecting
    /// replays.
    accepted: Mutex<BTreeSet<(i64, u64)>>,
}

impl Verifier {
    /// Returns `None` if the public key's variable is unset. An empty key is malformed.
    pub(crate) fn from_environment() -> Result<Option<Self>, Error> {
        let Some(public_key) = env::var_os(PUBLIC_KEY_VARIABLE) else {
            return Ok(None);
        };
        let public_key = public_key.into_string().map_err(|_| Error::PublicKey)?;
        let key = BASE64
            .decode(&public_key)
            .ok()
            .filter(|key| key.len() == KEY_LENGTH);
        Ok(Some(Self {
            key: UnparsedPublicKey::new(&ED25519, key.ok_or(Error::PublicKey)?),
            pod: env::var(POD_UID_VARIABLE)
                .ok()
                .filter(|uid| !uid.is_empty())
                .ok_or(Error::PodUid)?,
            challenge: Challenge {
                public_key,
                instance: BASE64.encode(random::<16>()?),
            },
            accepted: Mutex::default(),
        }))
    }

    pub(crate) fn challenge(&self) -> &Challenge {
        &self.challenge
    }

    /// Verifies everything in a request except its body.
    pub(crate) fn check(
        &self,
        method: &str,
        path: &str,
        header: Option<&str>,
    ) -> Result<SignedBody, AuthError> {
        let header = header.ok_or(AuthError::Unsigned)?;
        let (signed_fields, signature) = header
            .rsplit_once(",signature=")
            .ok_or(AuthError::Unsigned)?;
        let [pod, instance, expires, nonce, body] = parse_fields(
            signed_fields,
            ["pod", "instance", "expires", "nonce", "body"],
        )
        .ok_or(AuthError::BadSignature)?;
        let (Ok(expires), Ok(nonce), Ok(signature)) = (
            expires.parse::<i64>(),
            nonce.parse(),
            BASE64.decode(signature),
        ) else {
            return Err(AuthError::BadSignature);
        };
        // The cheap checks come first, because anyone can send requests.
        if pod != self.pod {
            return Err(AuthError::OtherPod);
        }
        if instance != self.challenge.instance {
            return Err(AuthError::OtherInstance);
        }
        let text = signed_text(method, path, signed_fields);
        self.key
            .verify(text.as_bytes(), &signature)
            .map_err(|_| AuthError::BadSignature)?;

        let now = Timestamp::now().as_second();
        let age = now.saturating_sub(expires).saturating_add(VALIDITY_SECONDS);
        if !(-VALIDITY_SECONDS..=VALIDITY_SECONDS).contains(&age) {
            return Err(AuthError::ClockSkew(age));
        }
        let mut accepted = self.accepted.lock();
        // Forget the expired requests, which the check above rejects anyway.
        *accepted = accepted.split_off(&(now, 0));
        if accepted.insert((expires, nonce)) {
            Ok(SignedBody(body.to_owned()))
        } else {
            Err(AuthError::Replayed)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_cannot_add_a_field_to_what_is_signed() {
        assert!(Challenge::parse("Drover-Ed25519 key=a,instance=b").is_some());
        for instance in ["b,pod=other", "b pod=other", "b\npod", &"b".repeat(129)] {
            assert_eq!(
                Challenge::parse(&format!("Drover-Ed25519 key=a,instance={instance}")),
                None
            );
        }
    }
}
