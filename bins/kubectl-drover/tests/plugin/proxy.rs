//! Tests of reaching a cluster through a proxy.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    path::Path,
};

use super::*;

#[test]
fn the_proxy_is_used_unless_the_server_is_in_no_proxy() {
    let [server, proxy] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [address, proxy_address] = [&server, &proxy].map(|listener| listener.local_addr().unwrap());
    let kubeconfig = Path::new(env!("CARGO_TARGET_TMPDIR")).join("proxy.kubeconfig");
    let text = format!(
        "{{current-context: c, contexts: [{{name: c, context: {{cluster: c}}}}], clusters: [{{name: c, cluster: {{server: 'http://{address}'}}}}]}}"
    );
    fs::write(&kubeconfig, text).unwrap();

    for (no_proxy, listener, start) in [
        ("", proxy, format!("CONNECT {address} ")),
        ("127.0.0.1", server, "GET /".into()),
    ] {
        let first_line =
            std::thread::spawn(move || BufReader::new(listener.accept().unwrap().0).lines().next());
        let mut command = command(PROGRAM, &["status", "collaset/web", "--request-timeout=5s"]);
        command
            .env("KUBECONFIG", &kubeconfig)
            .env("HTTPS_PROXY", format!("http://{proxy_address}"))
            .env("NO_PROXY", no_proxy);
        let run = run_with_input(&mut command, b"");
        assert!(
            run.code == Some(1) && !run.stderr.contains("feature"),
            "{run:?}"
        );
        assert!(
            first_line
                .join()
                .unwrap()
                .unwrap()
                .unwrap()
                .starts_with(&start)
        );
    }
}
