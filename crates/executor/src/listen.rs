//! The listening socket. Host names are never resolved, because a static glibc cannot do that in an
//! arbitrary image.

use std::{
    fs,
    io::{self, ErrorKind},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use tokio::net::TcpListener;

/// Parses `IP:PORT`, `localhost:PORT` or `:PORT`.
pub(crate) fn parse(text: &str) -> Result<SocketAddr, &'static str> {
    let parsed = match text.split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}").parse(),
        Some(("localhost", port)) => format!("127.0.0.1:{port}").parse(),
        _ => text.parse(),
    };
    parsed
        .map_err(|_| "expected an IP address and a port, such as 0.0.0.0:5758, [::1]:5758 or :5758")
}

/// Binds the socket. As in Go, a wildcard address covers both IPv4 and IPv6 if one socket can serve
/// both.
pub(crate) async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let ipv6_only =
        || fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|value| value.starts_with(b"1"));
    if !address.ip().is_unspecified() || ipv6_only() {
        return TcpListener::bind(address).await;
    }
    match TcpListener::bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port()))).await {
        Err(error) if error.kind() != ErrorKind::AddrInUse => {
            TcpListener::bind(SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()))).await
        }
        bound => bound,
    }
}
