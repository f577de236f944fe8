//! Accepts connections, and keeps any one caller from using up the executor's descriptors or memory.

use std::{collections::BTreeMap, convert::Infallible, net::IpAddr, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, task::JoinHandle};

const MAX_CONNECTIONS: usize = 64;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// For each connection. It is also the limit for a request's head.
const BUFFER_SIZE: usize = 16 * 1024;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

/// A new connection is always accepted. At the limit, another is closed to make room for it.
pub(crate) async fn serve(listener: TcpListener, router: Router) -> Infallible {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(BUFFER_SIZE);
    // A caller that pipelines requests on its open connections would keep new ones waiting.
    http.keep_alive(false);
    let mut open = Connections::default();
    loop {
        let accepted = listener.accept().await;
        open.0.retain(|(_, task)| !task.is_finished());
        let Ok((stream, peer)) = accepted else {
            // The process may be out of descriptors.
            open.close_one().await;
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        if open.0.len() >= MAX_CONNECTIONS {
            open.close_one().await;
        }
        let connection = http.serve_connection(
            TokioIo::new(stream),
            TowerToHyperService::new(router.clone()),
        );
        open.0
            .push((peer.ip(), tokio::spawn(async { drop(connection.await) })));
        // Requests that have arrived are served before more connections can displace theirs.
        tokio::task::yield_now().await;
    }
}

/// Each with its caller's address, the oldest first.
#[derive(Default)]
struct Connections(Vec<(IpAddr, JoinHandle<()>)>);

impl Connections {
    /// Closes the oldest connection of the address that has the most, so a flood displaces only its own.
    async fn close_one(&mut self) {
        let mut counts = BTreeMap::<_, usize>::new();
        self.0
            .iter()
            .for_each(|(address, _)| *counts.entry(*address).or_default() += 1);
        let most = counts.values().max();
        if let Some(position) = self
            .0
            .iter()
            .position(|(address, _)| counts.get(address) == most)
        {
            let (_, task) = self.0.remove(position);
            task.abort();
            let _ = task.await;
        }
    }
}
