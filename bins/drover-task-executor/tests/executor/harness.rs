//! Helpers that start executors in a scratch directory, call them, and inspect their processes. The
//! executor is the HTTP server that runs commands, called tasks, in a sandbox's pod.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const EXECUTOR: &str = env!("CARGO_BIN_EXE_drover-task-executor");
pub const FLAGS: [&str; 2] = ["-listen-addr=127.0.0.1:0", "-data-dir=data"];
/// A shell command that blocks until the test calls [`Scratch::unblock`].
pub const WAIT_UNTIL_UNBLOCKED: &str = "until [ -e go ]; do sleep 0.02; done";

/// Polls `probe` until it returns a value. The timeout is shorter than the executor's grace period,
/// so that only SIGTERM can explain why a process ended.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_with_timeout(8, what, probe)
}

#[track_caller]
pub fn wait_with_timeout<T>(seconds: u64, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Returns field `number` of `/proc/<pid>/stat`, as proc(5) numbers them.
pub fn stat(pid: i32, number: usize) -> Option<String> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(
        line.rsplit_once(") ")?
            .1
            .split(' ')
            .nth(number - 3)?
            .to_owned(),
    )
}

pub fn is_running(pid: i32) -> bool {
    stat(pid, 3).is_some_and(|state| state != "Z" && state != "X")
}

#[track_caller]
pub fn wait_for_exit(pid: i32) {
    wait_for("a process to end", || (!is_running(pid)).then_some(()));
}

pub fn kill(pid: i32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
}

/// Returns a task that runs a shell script.
pub fn shell_task(name: &str, script: &str) -> Value {
    json!({"name": name, "process": {"command": ["sh", "-c", script]}})
}

/// Whether this process can create namespaces. If it cannot, a message says that the test is
/// skipped.
pub fn can_unshare() -> bool {
    let succeeded = Command::new("unshare")
        .args(["-muinpf", "true"])
        .status()
        .is_ok_and(|status| status.success());
    if !succeeded {
        assert!(
            std::env::var_os("CI").is_none(),
            "CI must be able to make namespaces"
        );
        eprintln!("skipped: making namespaces needs root");
    }
    succeeded
}

/// The working directory of a test's processes. Dropping this value kills the processes.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default()
    }

    /// Creates the file that [`WAIT_UNTIL_UNBLOCKED`] waits for.
    pub fn unblock(&self) {
        fs::write(self.path("go"), "").unwrap();
    }

    /// Waits for a task to write a pid into `file`.
    #[track_caller]
    pub fn wait_for_pid(&self, file: &str) -> i32 {
        wait_for(file, || self.read(file).strip_suffix('\n')?.parse().ok())
    }

    /// Returns a command whose descendants all inherit the variable by which [`Self::processes`]
    /// finds them.
    pub fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(self.0.path())
            .stdin(Stdio::null());
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("SCRATCH", self.0.path());
        command
    }

    /// Lists the processes that were started from this directory, and their descendants.
    pub fn processes(&self) -> Vec<i32> {
        let marker = format!("SCRATCH={}", self.0.path().display());
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|pid| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment
                .split(|byte| *byte == 0)
                .any(|variable| variable == marker.as_bytes())
        })
        .collect()
    }

    /// Starts an executor with the default [`FLAGS`].
    pub fn start(&self) -> Executor {
        self.start_with(&mut self.command(EXECUTOR, &FLAGS))
    }

    pub fn start_with(&self, command: &mut Command) -> Executor {
        let mut child = command
            .stderr(File::create(self.path("log")).unwrap())
            .spawn()
            .unwrap();
        let address = wait_for("the executor to listen", || {
            assert_eq!(child.try_wait().unwrap(), None, "{}", self.read("log"));
            self.read("log")
                .split_once("address=")?
                .1
                .split_once('\n')?
                .0
                .parse()
                .ok()
        });
        Executor { child, address }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.read("log"));
        }
        // Require two empty scans in a row, because a process shows no environment during exec.
        let mut empty_scans = 0;
        while empty_scans < 2 {
            let left = self.processes();
            empty_scans = if left.is_empty() { empty_scans + 1 } else { 0 };
            left.into_iter().for_each(|pid| kill(pid, Signal::KILL));
        }
    }
}

/// A running executor. Dropping it sends SIGKILL.
pub struct Executor {
    child: Child,
    pub address: SocketAddr,
}

impl Executor {
    pub fn pid(&self) -> i32 {
        self.child.id().try_into().unwrap()
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the executor to exit", || self.child.try_wait().unwrap())
    }

    pub fn request(&self, method: &str, path: &str, body: &str) -> (u16, Value) {
        self.request_with(method, path, "", body).1
    }

    /// Sends a request with extra `headers`, each ending in CRLF. Also returns the head of the
    /// response.
    pub fn request_with(
        &self,
        method: &str,
        path: &str,
        headers: &str,
        body: &str,
    ) -> (String, (u16, Value)) {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream
            .set_read_timeout(Some(Duration::from_secs(20)))
            .unwrap();
        let head =
            format!("{method} {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n{headers}");
        stream
            .write_all(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        assert!(
            body.is_empty() || head.contains("content-type: application/json"),
            "{reply}"
        );
        let body = if body.is_empty() {
            Value::Null
        } else {
            serde_json::from_str(body).unwrap()
        };
        (head.to_owned(), (head[9..12].parse().unwrap(), body))
    }

    /// Returns the executor's peak resident memory.
    pub fn peak_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        kib.unwrap().trim().parse::<u64>().unwrap() / 1024
    }

    pub fn get(&self, path: &str) -> (u16, Value) {
        self.request("GET", path, "")
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        self.request("POST", path, &body.to_string())
    }

    /// Creates a task, and asserts that the executor accepts it.
    #[track_caller]
    pub fn create(&self, task: &Value) {
        let (status, reply) = self.post("/tasks", task);
        assert_eq!(status, 201, "{reply}");
    }

    #[track_caller]
    pub fn delete(&self, name: &str) {
        assert_eq!(
            self.request("DELETE", &format!("/tasks/{name}"), ""),
            (204, Value::Null)
        );
    }

    pub fn task_names(&self) -> Vec<String> {
        let (status, tasks) = self.get("/getTasks");
        assert_eq!(status, 200);
        tasks
            .as_array()
            .unwrap()
            .iter()
            .map(|task| task["name"].as_str().unwrap().to_owned())
            .collect()
    }

    pub fn status(&self, name: &str) -> Value {
        self.get(&format!("/tasks/{name}")).1["processStatus"].take()
    }

    /// Waits until the task has terminated, and returns its `terminated` state.
    #[track_caller]
    pub fn wait_for_outcome(&self, name: &str) -> Value {
        wait_for("the task to end", || {
            self.status(name).get("terminated").cloned()
        })
    }

    #[track_caller]
    pub fn assert_ends(&self, name: &str, code: i32, reason: &str) -> Value {
        let ended = self.wait_for_outcome(name);
        assert_eq!(
            (&ended["exitCode"], &ended["reason"]),
            (&json!(code), &json!(reason)),
            "{ended}"
        );
        ended
    }

    #[track_caller]
    pub fn wait_until_empty(&self) {
        wait_for("the tasks to go", || {
            self.task_names().is_empty().then_some(())
        });
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Asserts that a response has the status `expected`, and a message that contains `cause`.
#[track_caller]
pub fn assert_error((status, body): (u16, Value), expected: u16, cause: &str) {
    let code = match expected {
        400 => "Bad Request",
        401 => "Unauthorized",
        404 => "Not Found",
        405 => "Method Not Allowed",
        413 => "Payload Too Large",
        500 => "Internal Server Error",
        _ => panic!("no route answers {expected}"),
    };
    assert_eq!((status, &body["code"]), (expected, &json!(code)), "{body}");
    assert!(
        body["message"].as_str().unwrap().contains(cause),
        "{body} lacks {cause:?}"
    );
}
