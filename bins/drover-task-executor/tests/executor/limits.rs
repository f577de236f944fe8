//! Tests of the executor's limits on slow, large and idle requests. The executor is the HTTP server
//! that runs commands, called tasks, in a sandbox's pod.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    time::Duration,
};

use serde_json::json;
use tokio::net::TcpSocket;

use crate::{harness::*, signatures::*};

/// Opens a connection, and sends only the start of a request.
fn send_part(executor: &Executor, start: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect_timeout(&executor.address, Duration::from_secs(8)).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    // The executor may stop reading, so the write must not block.
    stream
        .set_write_timeout(Some(Duration::from_millis(20)))
        .unwrap();
    let _ = stream.write_all(start);
    stream
}

/// Waits for the executor to close the connection, and returns what it has sent.
#[track_caller]
fn read_until_closed(mut stream: TcpStream) -> String {
    let mut reply = String::new();
    match stream.read_to_string(&mut reply) {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => {
            panic!("the executor did not close the connection: {error}")
        }
        _ => reply,
    }
}

#[test]
fn stalled_and_idle_connections_are_closed() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let streams = [
        "",
        "GET /getTasks HTTP/1.1\r\nHo",
        "GET /health HTTP/1.1\r\nHost: test\r\n\r\n",
        "POST /setTasks HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n[",
    ]
    .map(|start| send_part(&executor, start.as_bytes()));
    let [.., idle, half_a_body] = streams.map(read_until_closed);
    assert!(
        idle.starts_with("HTTP/1.1 200") && half_a_body.starts_with("HTTP/1.1 408"),
        "{half_a_body}"
    );
}

#[test]
fn probes_and_the_controller_are_served_while_another_client_holds_connections() {
    let scratch = Scratch::new();
    let mut command =
        with_key(scratch.command("sh", &["-c", r#"ulimit -n 128; exec "$@""#, "sh", EXECUTOR]));
    let executor = scratch.start_with(command.args(FLAGS));
    // This connection is the oldest, but comes from a different address than the idle ones below.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()
        .unwrap();
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.2:0".parse().unwrap()).unwrap();
    let mut early = runtime
        .block_on(socket.connect(executor.address))
        .unwrap()
        .into_std()
        .unwrap();
    early.set_nonblocking(false).unwrap();

    let _held: Vec<_> = (0..200)
        .map(|_| send_part(&executor, b"GET /health HT"))
        .collect();
    assert_eq!(executor.get("/health").0, 200);
    assert_eq!(
        send(&executor, GET_TASKS, &sign(&executor, GET_TASKS)).0,
        200
    );
    early.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
    assert!(read_until_closed(early).contains("healthy"));
}

#[test]
fn stalled_bodies_take_little_memory_with_or_without_a_key() {
    let head = "POST /setTasks HTTP/1.1\r\nHost: test\r\nContent-Length: 1048576\r\n\r\n";
    let most_of_a_request = head.to_owned() + &" ".repeat(1_000_000);
    let scratch = Scratch::new();
    for mut command in [
        scratch.command(EXECUTOR, &FLAGS),
        with_key(scratch.command(EXECUTOR, &FLAGS)),
    ] {
        let executor = scratch.start_with(&mut command);
        let before = executor.peak_mib();
        let _held: Vec<_> = (0..100)
            .map(|_| send_part(&executor, most_of_a_request.as_bytes()))
            .collect();
        assert_ne!(executor.post("/setTasks", &json!([])).0, 408);
        let grown = executor.peak_mib() - before;
        assert!(grown < 16, "the executor's peak memory grew by {grown} MiB");
    }
}

#[test]
fn a_body_of_many_small_values_takes_little_memory() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let before = executor.peak_mib();
    let empty_objects = |count| format!("[{}{{}}]", "{},".repeat(count));
    let variables = format!(
        r#"[{{"name": "a", "process": {{"env": {}}}}}]"#,
        empty_objects(340_000)
    );
    let replies = [empty_objects(340_000), variables, empty_objects(16_000)]
        .map(|body| executor.request("POST", "/setTasks", &body));
    let grown = executor.peak_mib() - before;
    assert!(grown < 16, "the executor's peak memory grew by {grown} MiB");
    let [tasks, variables, within_the_limit] = replies;
    assert_error(tasks, 400, "more than 16384 values");
    assert_error(variables, 400, "more than 16384 values");
    assert_eq!(within_the_limit, (200, json!([])));

    // Commas in a string are not values.
    executor.create(&shell_task(
        "a",
        &format!(r#": "\"{}""#, ",".repeat(20_000)),
    ));
}

#[test]
fn errors_quote_only_the_start_of_what_was_sent() {
    let scratch = Scratch::new();
    let executor = scratch.start();
    let long = "é".repeat(450_000);
    let with = |process| json!([{"name": "a", "process": process}]);
    for body in [
        json!([{"name": long}]),
        json!([long]),
        with(json!({"command": [long]})),
        with(json!({"command": ["true"], "workingDir": long})),
        with(json!({"command": ["true"], "env": [{"name": long, "valueFrom": {}}]})),
    ] {
        let (status, reply) = executor.post("/setTasks", &body);
        let sizes =
            [reply.to_string(), executor.get("/getTasks").1.to_string()].map(|text| text.len());
        assert!(
            status >= 400 && sizes.iter().all(|size| *size < 1000),
            "{status}: {sizes:?} bytes"
        );
        executor.delete("a");
    }
    assert!(
        executor
            .get(&format!("/tasks/{}", "a".repeat(8000)))
            .1
            .to_string()
            .len()
            < 1000
    );
    assert!(scratch.read("log").len() < 10_000);
}
