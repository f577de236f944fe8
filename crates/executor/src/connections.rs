//! Accepts connections, and keeps any one client from exhausting the executor's file descriptors or
//! memory.

use std::{collections::BTreeMap, convert::Infallible, net::IpAddr, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, task::JoinHandle};

const MAX_CONNECTIONS: usize = 64;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// The size of each connection's buffer. It also limits the size of a request's head.
const BUFFER_SIZE: usize = 16 * 1024;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);

/// Accepts every new connection. At the connection limit, an older connection is closed to make
/// room.
pub(crate) async fn serve(listener: TcpListener, router: Router) -> Infallible {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(BUFFER_SIZE);
    // With keep-alive, a client that pipelines requests on its open connections would starve new
    // connections.
    http.keep_alive(false);
    let mut open = Connections::default();
    loop {
        let accepted = listener.accept().await;
        open.0.retain(|(_, task)| !task.is_finished());
        let Ok((stream, peer)) = accepted else {
            // The process may have run out of file descriptors.
            open.evict_one().await;
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        if open.0.len() >= MAX_CONNECTIONS {
            open.evict_one().await;
        }
        let connection = http.serve_connection(
            TokioIo::new(stream),
            TowerToHyperService::new(router.clone()),
        );
        open.0
            .push((peer.ip(), tokio::spawn(async { drop(connection.await) })));
        // Yield, so that requests that have arrived are served before new connections can evict
        // their connections.
        tokio::task::yield_now().await;
    }
}

/// The open connections and their client addresses, oldest first.
#[derive(Default)]
struct Connections(Vec<(IpAddr, JoinHandle<()>)>);

impl Connections {
    /// Closes the oldest connection of the address that has the most, so that a client that floods
    /// the executor evicts only its own connections.
    async fn evict_one(&mut self) {
        let mut counts = BTreeMap::<_, usize>::new();
        for (address, _) in &self.0 {
            *counts.entry(*address).or_default() += 1;
        }
        let highest_count = counts.values().max();
        if let Some(position) = self
            .0
            .iter()
            .position(|(address, _)| counts.get(address) == highest_count)
        {
            let (_, task) = self.0.remove(position);
            task.abort();
            let _ = task.await;
        }
    }
}
