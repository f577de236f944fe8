//! Tests of how the plugin finds its cluster, its user and its proxy.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    thread,
};

use serde_json::json;

use super::*;

/// Runs `status` with `flags` and `variables`, and returns the head of the request that a loopback
/// server gets. In both, `SERVER` stands for that server's address and `FILE` for a kubeconfig. The
/// kubeconfig's cluster `near` is that server, and its context uses the cluster `far`.
fn request(flags: &str, variables: &[(&str, &str)]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "far", "user": "one"}}],
        "clusters": [
            {"name": "far", "cluster": {"server": "http://localhost:1"}},
            {"name": "near", "cluster": {"server": format!("http://{address}")}},
        ],
        "users": [{"name": "one", "user": {"token": "first"}}, {"name": "two", "user": {"token": "second"}}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, kubeconfig.to_string()).unwrap();
    let fill = |text: &str| {
        text.replace("SERVER", &address)
            .replace("FILE", file.path().to_str().unwrap())
    };
    let accepting = listener.try_clone().unwrap();
    let server = thread::spawn(move || {
        let lines = BufReader::new(accepting.accept().unwrap().0)
            .lines()
            .map(Result::unwrap);
        lines
            .take_while(|line| !line.is_empty())
            .collect::<Vec<_>>()
            .join("\n")
    });
    let line = fill(&format!("status collaset/web {flags}"));
    let mut command = command(PROGRAM, &line.split(' ').collect::<Vec<_>>());
    command.env("KUBECONFIG", file.path());
    command.envs(variables.iter().map(|(name, value)| (name, fill(value))));
    let run = run_with_input(&mut command, b"");
    // This ends the wait of a server that the plugin has not called.
    let _ = std::net::TcpStream::connect(&address);
    format!("{}\n{}", server.join().unwrap(), run.stderr)
}

#[test]
fn kubectls_flags_choose_the_cluster_and_the_user() {
    for (flags, expected) in [
        ("--cluster near", "authorization: Bearer first"),
        ("--cluster near --user two", "authorization: Bearer second"),
        (
            "-s http://SERVER --token=third",
            "authorization: Bearer third",
        ),
        (
            "-s http://SERVER --username a --password b",
            "authorization: Basic YTpi",
        ),
        (
            "--cluster near --as a --as-group g --as-group h",
            "impersonate-group: g\nimpersonate-group: h",
        ),
        (
            "--cluster near --as a --as-uid 7 --cache-dir x",
            "impersonate-uid: 7",
        ),
        (
            "--cluster near --user three",
            "the kubeconfig has no user \"three\"",
        ),
        ("--cluster near --as-group g", "need --as"),
    ] {
        let request = request(flags, &[]);
        assert!(request.contains(expected), "{flags}: {request}");
    }
}

#[test]
fn the_kubeconfigs_token_is_not_sent_to_another_server_in_clear_text() {
    let request = request("-s http://SERVER", &[]);
    assert!(
        request.starts_with("GET /apis/") && !request.contains("authorization"),
        "{request}"
    );
}

#[test]
fn a_named_cluster_is_never_replaced_by_that_of_the_pod() {
    let in_pod = [
        ("KUBECONFIG", ""),
        ("HOME", "/nonexistent"),
        ("KUBERNETES_SERVICE_HOST", "127.0.0.1"),
    ];
    let request = request("--cluster near", &in_pod);
    assert!(request.contains("/nonexistent/.kube/config"), "{request}");
}

#[test]
fn a_missing_kubeconfig_is_skipped() {
    for (flags, list) in [
        ("--cluster near", "/nonexistent:FILE"),
        ("-s http://SERVER", "/nonexistent"),
    ] {
        let request = request(flags, &[("KUBECONFIG", list)]);
        assert!(request.starts_with("GET /apis/"), "{list}: {request}");
    }
}

#[test]
fn the_proxy_is_used_for_every_server_except_on_loopback() {
    let proxied = request(
        "-s https://cluster.test:6443",
        &[("HTTPS_PROXY", "SERVER"), ("NO_PROXY", "a.test,")],
    );
    assert!(
        proxied.starts_with("CONNECT cluster.test:6443 "),
        "{proxied}"
    );
    let direct = request(
        "--cluster near",
        &[("HTTP_PROXY", "localhost:1"), ("NO_PROXY", "a.test,")],
    );
    assert!(direct.starts_with("GET /apis/"), "{direct}");
}
