//! How a controller signs a call, and how an executor checks it.
//!
//! ```text
//! 401, WWW-Authenticate: Drover-Ed25519 key=<public key>,instance=<random at the executor's start>
//! Authorization: Drover-Ed25519 pod=<UID>,instance=…,expires=<Unix time>,nonce=…,body=<SHA-256>,signature=…
//! ```
//!
//! The signature covers the method, the path and the fields before it. The header holds the body's digest,
//! so a call is checked before any of its body is kept.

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

/// The variable that gives an executor its controller's public key.
pub const PUBLIC_KEY_VARIABLE: &str = "DROVER_EXECUTOR_PUBLIC_KEY";
/// The variable that gives an executor the UID of its pod.
pub const POD_UID_VARIABLE: &str = "DROVER_POD_UID";
/// The length in bytes of a private key, and of a public one.
pub const KEY_LENGTH: usize = 32;

const SCHEME: &str = "Drover-Ed25519";
/// How many seconds a call is valid for, which is also how far the two clocks may differ.
const LIFETIME: i64 = 300;

/// The operating system gives no random numbers.
#[derive(Debug, thiserror::Error)]
#[error("the operating system gives no random numbers")]
pub struct NoRandomness;

/// Random bytes that are fit for a key.
pub fn random<const N: usize>() -> Result<[u8; N], NoRandomness> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|_| NoRandomness)
}

/// What an executor says of itself when it refuses a call.
#[derive(Clone, Debug, PartialEq)]
pub struct Challenge {
    public_key: String,
    /// New at each start, since a new process does not know which calls the last one has served.
    instance: String,
}

impl Challenge {
    /// Reads a `WWW-Authenticate` header.
    pub fn parse(header: &str) -> Option<Self> {
        let [public_key, instance] = fields(header, ["key", "instance"])?.map(str::to_owned);
        Some(Self {
            public_key,
            instance,
        })
    }

    /// The key that the executor checks calls with.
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

/// The values of a header that has exactly these fields, in this order.
fn fields<'a, const N: usize>(header: &'a str, names: [&str; N]) -> Option<[&'a str; N]> {
    let mut rest = header.strip_prefix(SCHEME)?.strip_prefix(' ')?.split(',');
    let mut values = [""; N];
    for (value, name) in values.iter_mut().zip(names) {
        *value = rest.next()?.strip_prefix(name)?.strip_prefix('=')?;
    }
    // A controller signs the instance that a pod names, so that must not be able to hold another field.
    let is_plain = |value: &&str| {
        value.len() <= 128
            && value
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (rest.next().is_none() && values.iter().all(is_plain)).then_some(values)
}

/// A call to be signed.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The UID of the pod that it is for.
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
    /// Any [`KEY_LENGTH`] bytes are a key.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        Ed25519KeyPair::from_seed_unchecked(bytes).ok().map(Self)
    }

    /// The value for [`PUBLIC_KEY_VARIABLE`].
    pub fn public_key(&self) -> String {
        BASE64.encode(self.0.public_key())
    }

    /// The `Authorization` header with which the executor that sent `challenge` serves `call` once.
    pub fn sign(
        &self,
        call: Call<'_>,
        challenge: &Challenge,
        now: Timestamp,
    ) -> Result<String, NoRandomness> {
        let claims = format!(
            "{SCHEME} pod={},instance={},expires={},nonce={},body={}",
            call.pod,
            challenge.instance,
            now.as_second() + LIFETIME,
            u64::from_le_bytes(random()?),
            body_digest(call.body),
        );
        let signature = self
            .0
            .sign(signed_text(call.method, call.path, &claims).as_bytes());
        Ok(format!("{claims},signature={}", BASE64.encode(signature)))
    }
}

fn signed_text(method: &str, path: &str, claims: &str) -> String {
    format!("{method}\n{path}\n{claims}")
}

fn body_digest(body: &[u8]) -> String {
    BASE64.encode(digest(&SHA256, body))
}

/// Why a call is not served.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Denial {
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
         differ by at most {LIFETIME} s",
        .0.unsigned_abs(),
        if *.0 > 0 { "ago" } else { "in the future" }
    )]
    ClockSkew(i64),
    #[error("the call has been served before")]
    Replayed,
    #[error("the body is not the one that was signed")]
    OtherBody,
}

/// The digest that the body of a signed call must have.
pub(crate) struct SignedBody(String);

impl SignedBody {
    pub(crate) fn check(&self, body: &[u8]) -> Result<(), Denial> {
        if self.0 == body_digest(body) {
            Ok(())
        } else {
            Err(Denial::OtherBody)
        }
    }
}

/// Checks the calls to one executor.
pub(crate) struct Verifier {
    key: UnparsedPublicKey<Vec<u8>>,
    pod: String,
    challenge: Challenge,
    /// The expiry and the nonce of each call that was accepted and has not expired.
    accepted: Mutex<BTreeSet<(i64, u64)>>,
}

impl Verifier {
    /// None if the executor was given no key. An empty key is a malformed one.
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

    /// Checks all of a call but its body.
    pub(crate) fn check(
        &self,
        method: &str,
        path: &str,
        header: Option<&str>,
    ) -> Result<SignedBody, Denial> {
        let header = header.ok_or(Denial::Unsigned)?;
        let (claims, signature) = header.rsplit_once(",signature=").ok_or(Denial::Unsigned)?;
        let [pod, instance, expires, nonce, body] =
            fields(claims, ["pod", "instance", "expires", "nonce", "body"])
                .ok_or(Denial::BadSignature)?;
        let (Ok(expires), Ok(nonce), Ok(signature)) = (
            expires.parse::<i64>(),
            nonce.parse(),
            BASE64.decode(signature),
        ) else {
            return Err(Denial::BadSignature);
        };
        // The cheap checks come first, since anyone can send calls.
        if pod != self.pod {
            return Err(Denial::OtherPod);
        }
        if instance != self.challenge.instance {
            return Err(Denial::OtherInstance);
        }
        let text = signed_text(method, path, claims);
        self.key
            .verify(text.as_bytes(), &signature)
            .map_err(|_| Denial::BadSignature)?;

        let now = Timestamp::now().as_second();
        let age = now.saturating_sub(expires).saturating_add(LIFETIME);
        if !(-LIFETIME..=LIFETIME).contains(&age) {
            return Err(Denial::ClockSkew(age));
        }
        let mut accepted = self.accepted.lock();
        *accepted = accepted.split_off(&(now, 0));
        if accepted.insert((expires, nonce)) {
            Ok(SignedBody(body.to_owned()))
        } else {
            Err(Denial::Replayed)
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
