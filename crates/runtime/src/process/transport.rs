//! The HTTP stack under the client. It is put together here because kube's stack has no socket options.

use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Config,
    client::{Body, ClientBuilder, ConfigExt, DynBody},
};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxService};

type Stack = BoxService<Request<Body>, Response<Box<DynBody>>, BoxError>;

/// This timeout is shorter than the one that detects a silent watch. Whatever has dropped the
/// watch's connection has probably dropped the idle ones too, and the new watch must not get one of
/// those.
const IDLE_TIMEOUT: Duration = Duration::from_secs(25);

/// The stack sends each request once: a reconcile has to observe again before it repeats a write.
pub(super) fn builder(mut config: Config) -> kube::Result<ClientBuilder<Stack>> {
    if config.proxy_url.is_some() {
        // Only kube's stack can tunnel through a proxy.
        config.default_retry = false;
        return ClientBuilder::try_from(config);
    }
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp())?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_write_timeout(config.write_timeout);
    let pool = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(connector);
    let stack = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool)
        .map_response(|response| {
            response.map(|body| Box::new(body.map_err(BoxError::from)) as Box<DynBody>)
        });
    Ok(ClientBuilder::new(stack.boxed(), config.default_namespace))
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // Otherwise a connection's first request waits some 40 ms for the end of the TLS handshake to be acknowledged.
    tcp.set_nodelay(true);
    tcp
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use http::{StatusCode, Uri};
    use tokio::net::TcpListener;

    use super::*;

    /// A server that is too busy for its first request, and the number of requests that it has had.
    async fn busy_server() -> (Uri, Arc<AtomicUsize>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap())
            .parse()
            .unwrap();
        let requests = Arc::<AtomicUsize>::default();
        let counter = requests.clone();
        let answer = move || async move {
            let is_first = counter.fetch_add(1, Ordering::Relaxed) == 0;
            if is_first {
                StatusCode::TOO_MANY_REQUESTS
            } else {
                StatusCode::OK
            }
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        (url, requests)
    }

    async fn post(mut config: Config) -> kube::Result<StatusCode> {
        config.root_cert = Some(Vec::new());
        let request = Request::post("/").body(Body::empty()).unwrap();
        Ok(builder(config)?.build().send(request).await?.status())
    }

    #[tokio::test]
    async fn a_socket_does_not_hold_back_small_writes() {
        let (url, _) = busy_server().await;
        assert!(tcp().oneshot(url).await.unwrap().inner().nodelay().unwrap());
    }

    #[tokio::test]
    async fn a_request_is_sent_once() {
        let (url, _) = busy_server().await;
        assert_eq!(
            post(Config::new(url)).await.unwrap(),
            StatusCode::TOO_MANY_REQUESTS
        );
    }

    #[tokio::test]
    async fn a_proxy_is_not_bypassed() {
        let ((url, direct), (proxy, proxied)) = (busy_server().await, busy_server().await);
        let mut config = Config::new(url);
        config.proxy_url = Some(proxy);
        assert!(post(config).await.is_err());
        let requests = [direct, proxied].map(|count| count.load(Ordering::Relaxed));
        assert_eq!(requests, [0, 1]);
    }
}
