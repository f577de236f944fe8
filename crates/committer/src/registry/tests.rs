//! What the local cluster's registry cannot show: tokens, separate storage, outages and silence.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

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

/// Serves on loopback, and returns its address. `answer` gets a request as `METHOD path authorization`
/// and the host, and may choose to stay silent.
async fn serve(answer: impl Fn(&str, &str) -> Option<Response> + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, answer) = (listener.local_addr().unwrap().to_string(), Arc::new(answer));
    let router = Router::new().fallback(move |request: Request| async move {
        let (head, body) = request.into_parts();
        let header = |name| head.headers.get(name).map_or("-", |value| value.to_str().unwrap());
        let line = format!("{} {} {}", head.method, head.uri, header("authorization"));
        let Some(response) = answer(&line, header("host")) else { return std::future::pending().await };
        axum::body::to_bytes(body, usize::MAX).await.unwrap();
        response
    });
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

async fn open(host: &str, password: &str) -> Result<Repository, Cause> {
    let auths = serde_json::from_value(json!({host: {"username": "u", "password": password}})).unwrap();
    let access = Access { insecure: true, auths, ..Access::default() };
    Repository::open(&Reference::parse(&format!("{host}/a:t")).unwrap(), &access).await
}

fn begun(at: &str) -> Response {
    (StatusCode::ACCEPTED, [("location", at)]).into_response()
}

fn contents() -> Contents {
    stream::iter([Ok(Bytes::from("ab")), Ok(Bytes::from("c"))]).boxed()
}

#[tokio::test]
async fn fetches_a_token_and_another_when_it_expires() {
    let valid = AtomicUsize::new(1);
    let host = serve(move |line, host| {
        let token = format!("t{}", valid.load(SeqCst));
        let challenge = format!(r#"Bearer realm="http://{host}/token",service="s,1",scope="x:a:pull,push""#);
        Some(if line == "GET /token?service=s%2C1&scope=repository%3Aa%3Apull%2Cpush Basic dTpyaWdodA==" {
            json!({"access_token": token}).to_string().into_response()
        } else if !line.ends_with(&format!("Bearer {token}")) {
            (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
        } else if line.starts_with("POST") {
            valid.fetch_add(1, SeqCst);
            begun("/upload?state=1")
        } else if line.starts_with("PUT /upload?state=1&digest=d ") {
            StatusCode::CREATED.into_response()
        } else {
            StatusCode::NOT_FOUND.into_response()
        })
    })
    .await;
    open(&host, "right").await.unwrap().upload("d", 3, contents).await.unwrap();
    let said = open(&host, "wrong").await.err().unwrap().to_string();
    assert_eq!(said, format!("cannot push to {host}: the registry refused the credentials"));
}

#[tokio::test]
async fn keeps_the_credentials_from_separate_storage() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let storage = serve(move |line, _| {
        record.lock().push(line.to_owned());
        Some(StatusCode::CREATED.into_response())
    })
    .await;
    let host = serve(move |line, _| {
        Some(match line.contains("Basic") {
            true => begun(&format!("http://{storage}/up")),
            false => (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=r")]).into_response(),
        })
    })
    .await;
    open(&host, "p").await.unwrap().upload("d", 3, contents).await.unwrap();
    assert_eq!(*seen.lock(), ["DELETE /up -", "PUT /up?digest=d -"]);
}

#[tokio::test]
async fn retries_an_outage_but_not_a_denial() {
    let puts = AtomicUsize::new(0);
    let denial = json!({"errors": [{"code": "DENIED", "message": "over quota"}]});
    let host = serve(move |line, _| {
        Some(match line.starts_with("PUT").then(|| puts.fetch_add(1, SeqCst)) {
            None => begun("/up"),
            Some(0) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
            Some(1) => (StatusCode::FORBIDDEN, denial.to_string()).into_response(),
            Some(_) => StatusCode::CREATED.into_response(),
        })
    })
    .await;
    let said = open(&host, "p").await.unwrap().upload("d", 3, contents).await.unwrap_err().to_string();
    assert!(said.ends_with("the registry answered 403 Forbidden: over quota"), "{said}");
}

#[tokio::test]
async fn gives_up_on_a_stalled_upload_but_not_on_a_slow_one() {
    let host = serve(|line, _| (!line.contains("digest=stalls")).then(|| begun("/up"))).await;
    let repository = open(&host, "p").await.unwrap();
    let endless = || stream::repeat(Bytes::from(vec![0; 1 << 16])).map(Ok).boxed();
    let trickle = |_| tokio::time::sleep(PATIENCE / 10).map(|()| Ok(Bytes::from("a")));
    let (stalled, slow) = tokio::join!(
        repository.upload("stalls", 1 << 40, endless),
        repository.upload("slow", 25, || stream::iter(0..25).then(trickle).boxed()),
    );
    assert!(stalled.unwrap_err().to_string().ends_with("the registry does not answer"));
    slow.unwrap();
}
