//! Tests of the registry client against mock servers. They cover what the real registry in the
//! cluster tests does not have: tokens, separate storage, outages and timeouts.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Instant,
};

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
};
use futures::{FutureExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;

use super::*;

/// Starts a server on loopback, and returns its address. `answer` receives each request as `METHOD
/// path authorization`, followed by the body if that is a form, and the host. If it returns `None`, the server never responds.
async fn serve(answer: impl Fn(&str, &str) -> Option<Response> + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, answer) = (listener.local_addr().unwrap().to_string(), Arc::new(answer));
    let router = Router::new().fallback(move |request: Request| async move {
        let (head, mut body) = request.into_parts();
        let header = |name| {
            head.headers
                .get(name)
                .map_or("-", |value| value.to_str().unwrap())
        };
        let mut line = format!("{} {} {}", head.method, head.uri, header("authorization"));
        if header("content-type") == "application/x-www-form-urlencoded" {
            let form = axum::body::to_bytes(std::mem::take(&mut body), usize::MAX).await;
            line += &format!(" {}", str::from_utf8(&form.unwrap()).unwrap());
        }
        let Some(response) = answer(&line, header("host")) else {
            return std::future::pending().await;
        };
        axum::body::to_bytes(body, usize::MAX).await.unwrap();
        response
    });
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

async fn open(host: &str, password: &str) -> Result<Repository, Cause> {
    let auths =
        serde_json::from_value(json!({host: {"username": "u", "password": password}})).unwrap();
    let access = RegistryAccess {
        insecure: true,
        auths,
        ..RegistryAccess::default()
    };
    Repository::open(&Reference::parse(&format!("{host}/a:t")).unwrap(), &access).await
}

fn upload_started(at: &str) -> Response {
    (StatusCode::ACCEPTED, [("location", at)]).into_response()
}

fn contents() -> BlobStream {
    stream::iter([Ok(Bytes::from("ab")), Ok(Bytes::from("c"))]).boxed()
}

#[tokio::test]
async fn fetches_a_token_and_another_when_it_expires() {
    let valid = AtomicUsize::new(1);
    let host = serve(move |line, host| {
        let token = format!("t{}", valid.load(SeqCst));
        let challenge =
            format!(r#"Bearer realm="http://{host}/token",service="s,1",scope="x:a:pull,push""#);
        Some(
            if line
                == "GET /token?service=s%2C1&scope=repository%3Aa%3Apull%2Cpush Basic dTpyaWdodA=="
            {
                json!({"access_token": token}).to_string().into_response()
            } else if !line.ends_with(&format!("Bearer {token}")) {
                (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
            } else if line.starts_with("POST") {
                valid.fetch_add(1, SeqCst);
                upload_started("/upload?state=1")
            } else if line.starts_with("PUT /upload?state=1&digest=d ") {
                StatusCode::CREATED.into_response()
            } else {
                StatusCode::NOT_FOUND.into_response()
            },
        )
    })
    .await;
    open(&host, "right")
        .await
        .unwrap()
        .upload("d", 3, contents)
        .await
        .unwrap();
    let message = open(&host, "wrong").await.err().unwrap().to_string();
    assert_eq!(
        message,
        format!("cannot push to {host}: the registry refused the credentials")
    );
}

#[tokio::test]
async fn exchanges_an_identity_token_for_an_access_token() {
    const EXCHANGE: &str = "POST /token - grant_type=refresh_token&refresh_token=a%26b\
        &client_id=drover&scope=repository%3Aa%3Apull%2Cpush&service=s";
    let host = serve(|line, host| {
        let challenge = format!(r#"Bearer realm="http://{host}/token",service="s""#);
        Some(if line == EXCHANGE {
            json!({"access_token": "t"}).to_string().into_response()
        } else if line.ends_with("Bearer t") {
            upload_started("/upload")
        } else {
            (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
        })
    })
    .await;
    let reference = Reference::parse(&format!("{host}/a:t")).unwrap();
    for (token, is_accepted) in [("a&b", true), ("other", false)] {
        // `az acr login` stores a fixed user with an empty password beside the token.
        let entry = json!({"auth": "MDAwMDo=", "identitytoken": token});
        let access = RegistryAccess {
            insecure: true,
            auths: serde_json::from_value(json!({&host: entry})).unwrap(),
            ..RegistryAccess::default()
        };
        assert_eq!(
            Repository::open(&reference, &access).await.is_ok(),
            is_accepted
        );
    }
}

#[tokio::test]
async fn does_not_send_the_credentials_to_a_separate_storage_host() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let storage = serve(move |line, _| {
        record.lock().push(line.to_owned());
        Some(StatusCode::CREATED.into_response())
    })
    .await;
    let host = serve(move |line, _| {
        Some(if line.contains("Basic") {
            upload_started(&format!("http://{storage}/up"))
        } else {
            (
                StatusCode::UNAUTHORIZED,
                [("www-authenticate", "Basic realm=r")],
            )
                .into_response()
        })
    })
    .await;
    open(&host, "p")
        .await
        .unwrap()
        .upload("d", 3, contents)
        .await
        .unwrap();
    assert_eq!(*seen.lock(), ["DELETE /up -", "PUT /up?digest=d -"]);
}

#[tokio::test]
async fn retries_an_outage_but_not_a_denial() {
    let puts = AtomicUsize::new(0);
    let denial = json!({"errors": [{"code": "DENIED", "message": "over quota"}]});
    let host = serve(move |line, _| {
        Some(
            match line.starts_with("PUT").then(|| puts.fetch_add(1, SeqCst)) {
                None => upload_started("/up"),
                Some(0) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
                Some(1) => (StatusCode::FORBIDDEN, denial.to_string()).into_response(),
                Some(_) => StatusCode::CREATED.into_response(),
            },
        )
    })
    .await;
    let message = open(&host, "p")
        .await
        .unwrap()
        .upload("d", 3, contents)
        .await
        .unwrap_err()
        .to_string();
    assert!(
        message.ends_with("the registry answered 403 Forbidden: over quota"),
        "{message}"
    );
}

#[tokio::test]
async fn gives_up_on_a_stalled_upload_but_not_on_a_slow_one() {
    let host =
        serve(|line, _| (!line.contains("digest=stalls")).then(|| upload_started("/up"))).await;
    let repository = open(&host, "p").await.unwrap();
    let endless = || {
        stream::repeat(Bytes::from(vec![0; 1 << 16]))
            .map(Ok)
            .boxed()
    };
    let trickle = |_| tokio::time::sleep(TIMEOUT / 10).map(|()| Ok(Bytes::from("a")));
    let (stalled, slow) = tokio::join!(
        repository.upload("stalls", 1 << 40, endless),
        repository.upload("slow", 25, || stream::iter(0..25).then(trickle).boxed()),
    );
    assert!(
        stalled
            .unwrap_err()
            .to_string()
            .ends_with("the registry does not answer")
    );
    slow.unwrap();
}

#[tokio::test]
async fn waits_as_long_as_the_registry_asks_unless_that_is_too_long() {
    let began = Instant::now();
    // This wait is longer than the sum of the default retry delays.
    let wait = Duration::from_secs(4);
    let busy = |delay: &'static str| {
        (StatusCode::TOO_MANY_REQUESTS, [("retry-after", delay)]).into_response()
    };
    let host = serve(move |_, _| {
        Some(if began.elapsed() < wait {
            busy("4")
        } else {
            upload_started("/up")
        })
    })
    .await;
    open(&host, "p").await.unwrap();

    for delay in ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"] {
        let host = serve(move |_, _| Some(busy(delay))).await;
        let message = open(&host, "p").await.err().unwrap().to_string();
        assert!(
            message.contains("429 Too Many Requests, and asks for a wait of"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn refuses_a_repository_that_allows_anonymous_pulls_but_not_pushes() {
    // Anonymous requests that start with `allowed` succeed. As on Docker Hub, a push creates the
    // repository.
    let result = async |allowed: &'static str| {
        let manifests = AtomicUsize::new(0);
        let host = serve(move |line, _| {
            let exists = manifests.load(SeqCst) > 0;
            let is_allowed = line.starts_with(allowed) && (exists || !line.starts_with("GET"));
            Some(if !line.contains("Basic") && !is_allowed {
                (
                    StatusCode::UNAUTHORIZED,
                    [("www-authenticate", "Basic realm=r")],
                )
                    .into_response()
            } else if line.starts_with("GET") {
                if exists {
                    StatusCode::OK
                } else {
                    StatusCode::NOT_FOUND
                }
                .into_response()
            } else {
                manifests.fetch_add(line.starts_with("PUT /v2/a/manifests/").into(), SeqCst);
                upload_started("/up")
            })
        })
        .await;
        open(&host, "p")
            .await
            .unwrap()
            .ensure_private()
            .await
            .map_err(|error| error.to_string())
    };
    assert_eq!(
        [result("nothing").await, result("").await],
        [Ok(()), Ok(())]
    );
    assert!(
        result("GET")
            .await
            .unwrap_err()
            .contains("anyone can pull from the repository a ")
    );
}

#[tokio::test]
async fn trusts_a_self_signed_ca_certificate_only_if_it_is_configured_and_valid() {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    const IN_CA_FILE: bool = true;
    const NOT_IN_CA_FILE: bool = false;
    let result = async |name: &str, expiry_year: i32, is_in_ca_file: bool| {
        let mut params = CertificateParams::new([name.into()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(expiry_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap().der().clone();
        let provider = tls::config(&[]).unwrap().crypto_provider().clone();
        let config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions();
        let config = config.unwrap().with_no_client_auth();
        let config = config.with_single_cert(
            vec![certificate.clone()],
            key.serialize_der().try_into().unwrap(),
        );
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let reference =
            Reference::parse(&format!("{}/a:t", listener.local_addr().unwrap())).unwrap();
        tokio::spawn(async move {
            while let Ok(mut connection) = acceptor.accept(listener.accept().await.unwrap().0).await
            {
                assert!(connection.read(&mut [0; 4096]).await.unwrap() > 0);
                let reply = "HTTP/1.1 202 Accepted\r\nlocation: /up\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
                connection.write_all(reply.as_bytes()).await.unwrap();
                connection.shutdown().await.unwrap();
            }
        });
        let access = RegistryAccess {
            ca_certificates: is_in_ca_file.then_some(certificate).into_iter().collect(),
            ..RegistryAccess::default()
        };
        Repository::open(&reference, &access)
            .await
            .map(drop)
            .map_err(|error| error.to_string())
    };
    assert_eq!(result("127.0.0.1", 2999, IN_CA_FILE).await, Ok(()));
    assert!(
        result("127.0.0.1", 2999, NOT_IN_CA_FILE)
            .await
            .unwrap_err()
            .contains("invalid peer certificate")
    );
    assert!(
        result("127.0.0.1", 2001, IN_CA_FILE)
            .await
            .unwrap_err()
            .contains("expired")
    );
    assert!(
        result("other.test", 2999, IN_CA_FILE)
            .await
            .unwrap_err()
            .contains("not valid for name")
    );
}

#[tokio::test]
async fn treats_a_401_for_the_test_image_as_not_found() {
    let manifests = Arc::new(AtomicUsize::new(0));
    let pushed = manifests.clone();
    let host = serve(move |line, _| {
        Some(if !line.contains("Basic") || line.starts_with("GET") {
            (
                StatusCode::UNAUTHORIZED,
                [("www-authenticate", "Basic realm=r")],
            )
                .into_response()
        } else {
            pushed.fetch_add(line.starts_with("PUT /v2/a/manifests/").into(), SeqCst);
            upload_started("/up")
        })
    })
    .await;
    open(&host, "p")
        .await
        .unwrap()
        .ensure_private()
        .await
        .unwrap();
    assert_eq!(manifests.load(SeqCst), 1);
}

#[tokio::test]
async fn deletes_a_manifest_whose_tag_is_gone_after_the_first_attempt() {
    let deletions = Arc::new(Mutex::new(Vec::new()));
    let seen = deletions.clone();
    let host = serve(move |line, _| {
        let mut seen = seen.lock();
        Some(
            match line.trim_end_matches(" -").split_once(" /v2/a/manifests/") {
                Some(("HEAD", "t")) if seen.is_empty() => {
                    [("docker-content-digest", "sha256:d")].into_response()
                }
                Some(("DELETE", name)) => {
                    seen.push(name.to_owned());
                    let status = [
                        StatusCode::ACCEPTED,
                        StatusCode::BAD_GATEWAY,
                        StatusCode::NOT_FOUND,
                    ];
                    status
                        .get(seen.len() - 1)
                        .unwrap_or(&StatusCode::ACCEPTED)
                        .into_response()
                }
                Some(_) => StatusCode::NOT_FOUND.into_response(),
                None => StatusCode::OK.into_response(),
            },
        )
    })
    .await;
    let access = RegistryAccess {
        insecure: true,
        ..RegistryAccess::default()
    };
    let reference = Reference::parse(&format!("{host}/a:t")).unwrap();
    // The second call finds no image, which is no error.
    for _ in 0..2 {
        delete_image(&reference, &access).await.unwrap();
        assert_eq!(*deletions.lock(), ["t", "sha256:d", "t", "sha256:d"]);
    }
}
