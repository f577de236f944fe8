//! Tests against a scripted API server on loopback, for sequences of responses that a real one
//! cannot reproduce reliably.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::mpsc,
    thread,
};

use serde_json::{Value, json};

use crate::{Output, drover};

/// Runs a command line against a server that sends these responses and then stops responding. Also
/// returns the requests that the server received.
fn run_against(responses: Vec<(u16, Value)>, line: &str) -> (Output, Vec<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "contexts": [{"name": "chosen", "context": {"cluster": "c", "namespace": "home"}}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, kubeconfig.to_string()).unwrap();
    let (record, requests) = mpsc::channel();
    let server = listener.try_clone().unwrap();
    thread::spawn(move || {
        for ((code, response), stream) in responses.into_iter().zip(server.incoming()) {
            let mut stream = BufReader::new(stream.unwrap());
            let head: Vec<_> = (&mut stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let length = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut request = head[0].clone();
            (&mut stream)
                .take(length.unwrap_or(0))
                .read_to_string(&mut request)
                .unwrap();
            record.send(request).unwrap();
            write!(
                stream.get_mut(),
                "HTTP/1.1 {code} X\r\nconnection: close\r\n\r\n{response}"
            )
            .unwrap();
        }
    });
    let flags = [
        "--kubeconfig",
        file.path().to_str().unwrap(),
        "--context",
        "chosen",
    ];
    (
        drover(&line.split(' ').chain(flags).collect::<Vec<_>>(), ""),
        requests.try_iter().collect(),
    )
}

/// Returns a response with a RadixBatch, a custom resource that lists jobs. Its short name is `rb`.
fn batch(uid: &str, generation: u8, jobs: &[&str]) -> (u16, Value) {
    let jobs: Vec<_> = jobs.iter().map(|name| json!({"name": name})).collect();
    let metadata = json!({"name": "b", "namespace": "home", "uid": uid, "generation": generation});
    (200, json!({"metadata": metadata, "spec": {"jobs": jobs}}))
}

fn rejection() -> (u16, Value) {
    (
        422,
        json!({"kind": "Status", "status": "Failure", "code": 422, "message": "rejected"}),
    )
}

#[test]
fn a_patch_is_recomputed_after_a_concurrent_edit() {
    let responses = vec![
        batch("u", 1, &["x", "y"]),
        rejection(),
        batch("u", 2, &["y", "x"]),
        batch("u", 3, &["y", "x"]),
    ];
    let (run, requests) = run_against(responses, "stop rb/b --job x");
    assert_eq!(
        run.stdout, "radixbatch/b stop requested for job x\n",
        "{run:?}"
    );
    assert!(
        requests[0].starts_with("GET /apis/radix.equinor.com/v1/namespaces/home/radixbatches/b")
    );
    assert!(
        requests[1].contains("/spec/jobs/0/stop") && requests[3].contains("/spec/jobs/1/stop"),
        "{requests:?}"
    );
}

#[test]
fn a_pause_fails_if_the_crd_has_dropped_its_field() {
    let (run, _) = run_against(vec![batch("u", 1, &["x"]); 2], "pause rb/b");
    assert!(
        run.code == Some(1) && run.stderr.contains("its CRD lacks the field"),
        "{run:?}"
    );
}

#[test]
fn a_patch_is_not_retried_if_it_was_invalid_or_the_object_was_recreated() {
    for (uid, cause) in [
        ("other", "deleted and recreated"),
        ("u", "cannot change radixbatch/b: rejected"),
    ] {
        let (run, _) = run_against(
            vec![batch("u", 1, &["x"]), rejection(), batch(uid, 1, &["x"])],
            "stop rb/b",
        );
        assert!(run.code == Some(1) && run.stderr.contains(cause), "{run:?}");
    }
}

#[test]
fn a_wait_survives_a_server_error_but_fails_if_the_object_is_recreated() {
    for (uid, code, end) in [
        ("u", 0, "radixbatch/b is done"),
        ("other", 1, "radixbatch/b was deleted"),
    ] {
        let (_, mut done) = batch(uid, 1, &["x"]);
        done["status"] = json!({"jobStatuses": [{"name": "x", "phase": "Succeeded"}]});
        let unavailable = (
            503,
            json!({"kind": "Status", "code": 503, "message": "starting"}),
        );
        let list = (
            200,
            json!({"metadata": {"resourceVersion": "1"}, "items": [done]}),
        );
        let (run, _) = run_against(
            vec![batch("u", 1, &["x"]), unavailable, list],
            "wait rb/b --timeout=2m",
        );
        assert!(
            run.stderr
                .contains("warning: cannot watch radixbatch/b: starting; trying again"),
            "{run:?}"
        );
        assert!(
            run.code == Some(code) && (run.stdout.contains(end) || run.stderr.contains(end)),
            "{run:?}"
        );
    }
}

#[test]
fn a_list_is_read_to_its_last_page() {
    let page = |name: &str, next: &str| {
        let claim = json!({"metadata": {"name": name}, "status": {"phase": "Bound"}});
        (
            200,
            json!({"metadata": {"continue": next}, "items": [claim]}),
        )
    };
    let (run, requests) = run_against(
        vec![page("one", "more"), page("two", "")],
        "status cnclaims",
    );
    assert!(
        run.stdout.contains("cnclaim/one") && run.stdout.contains("cnclaim/two"),
        "{run:?}"
    );
    assert!(requests[1].contains("continue=more"));
}

#[test]
fn a_timeout_or_an_invalid_namespace_is_reported() {
    for (line, cause) in [
        (
            "status --request-timeout=50ms",
            "cannot reach http://127.0.0.1",
        ),
        (
            "wait pool/p --timeout=50ms",
            "is not done after 50ms: the API server has not answered",
        ),
        ("status -n a/b", "\"a/b\" is not a valid namespace"),
    ] {
        let (run, _) = run_against(Vec::new(), line);
        assert!(run.code == Some(1) && run.stderr.contains(cause), "{run:?}");
    }
}
