//! The Linux network and mount namespaces that isolate a test cluster with a real kubelet from the
//! machine.
//!
//! The network has no external route, so an image pull or a probe can reach only the cluster.
//! Neither namespace is named, so both are destroyed, with their mounts and links, when their last
//! process exits.

use std::{
    fs::File,
    io,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    process::Command,
};

use tokio::{io::copy_bidirectional, net::TcpStream, sync::oneshot};

use super::{cgroup, processes::Processes};
use crate::{
    Result,
    command::{command, run},
    error::IoContext,
};

pub(crate) const NODE_IP: &str = "10.88.0.1";
pub(super) const POD_NETWORK: &str = "10.88.0.0/16";
pub(super) const BRIDGE: &str = "cni0";

/// The script that sets up the new namespaces and then keeps them alive. Its arguments are the
/// cluster's directory, the bridge's name and the node's IP address.
///
/// The node's components write to fixed paths, and a kubelet changes machine-wide kernel settings
/// when it starts. Each of those paths therefore gets a scratch copy that only this cluster sees.
const SETUP_SCRIPT: &str = r#"
ip link set lo up
# A bridge without a MAC address borrows a pod's. It changes when that pod is deleted, which disconnects the other pods.
ip link add "$2" address 02:00:0a:58:00:01 type bridge
ip address add "$3/16" dev "$2"
ip link set "$2" up
ip route add default dev "$2"
for path in /run /var/log /var/lib/kubelet /var/lib/cni; do
  mkdir -p "$path" "$1/scratch$path"
  mount --no-mtab --bind "$1/scratch$path" "$path"
done
for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
  kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  cat "/proc/sys/$key" >"$1/scratch/${key##*/}"
  mount --no-mtab --bind "$1/scratch/${key##*/}" "/proc/sys/$key"
done
mount --no-mtab --make-rshared /
touch "$1/scratch/ready"
exec sleep infinity
"#;

/// Returns the reason why this machine cannot run a real node, or `None` if it can.
pub(super) async fn unsupported_reason() -> Option<&'static str> {
    if !rustix::process::geteuid().is_root() {
        Some("a kubelet needs root")
    } else if run(command("unshare", ["--net", "--mount", "true"]))
        .await
        .is_err()
    {
        Some("root may not create namespaces here")
    } else {
        cgroup::unsupported_reason()
    }
}

#[derive(Clone, Copy)]
pub(super) struct LinuxNamespaces {
    /// The PID of the sleeping process that keeps the namespaces alive.
    pid: u32,
}

/// Forwards a loopback port of the machine to a port inside the cluster, until it is dropped.
pub(crate) struct Forwarder {
    pub(super) port: u16,
    _stop: oneshot::Sender<()>,
}

impl LinuxNamespaces {
    pub(super) async fn create(processes: &mut Processes<'_>) -> Result<Self> {
        let directory = processes.state.path("");
        let ready = processes.state.directory().join("scratch/ready");
        let namespaces = ["--net", "--mount", "--propagation=private"];
        let pid = processes.start(
            "unshare",
            &[
                &namespaces[..],
                &["sh", "-ec", SETUP_SCRIPT, "sh", &directory, BRIDGE, NODE_IP],
            ]
            .concat(),
        )?;
        processes
            .wait_until_ready("unshare", |_| std::future::ready(ready.exists()))
            .await?;
        Ok(Self { pid })
    }

    /// Returns a command that runs `program` inside the namespaces.
    pub(super) fn enter(&self, program: &Path) -> Command {
        let mut command = command(
            "nsenter",
            ["--net", "--mount", "--target", &self.pid.to_string(), "--"],
        );
        command.arg(program);
        command
    }

    fn network(&self) -> io::Result<File> {
        File::open(format!("/proc/{}/ns/net", self.pid))
    }

    /// Calls `work` on a thread that has entered the network namespace.
    pub(super) fn in_network<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let network = self.network()?;
        let inside = || enter_network(&network).and_then(|()| work());
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Starts forwarding to `inner_port`. A socket belongs to the network namespace of the thread
    /// that created it. The listener is therefore created on this thread, and the inner connections
    /// on a thread that has entered the cluster's namespace.
    pub(super) fn forward(&self, inner_port: u16) -> Result<Forwarder> {
        const ACTION: &str = "forward a port into the cluster";
        let network = self.network().context(ACTION)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context(ACTION)?;
        let port = listener.local_addr().context(ACTION)?.port();
        let (stop, stopped) = oneshot::channel();
        let serve = move || {
            enter_network(&network)?;
            tokio::runtime::Builder::new_current_thread()
                .enable_io()
                .build()?
                .block_on(async {
                    tokio::select! {
                        failed = relay(listener, inner_port) => failed,
                        _ = stopped => Ok(()),
                    }
                })
        };
        std::thread::spawn(|| {
            serve().unwrap_or_else(|error: io::Error| eprintln!("Cannot {ACTION}: {error}"))
        });
        Ok(Forwarder { port, _stop: stop })
    }
}

/// Moves the calling thread into a network namespace.
#[cfg(target_os = "linux")]
fn enter_network(namespace: &File) -> io::Result<()> {
    use std::os::fd::AsFd;

    use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

    Ok(move_into_link_name_space(
        namespace.as_fd(),
        Some(LinkNameSpaceType::Network),
    )?)
}

#[cfg(not(target_os = "linux"))]
fn enter_network(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

async fn relay(listener: TcpListener, inner_port: u16) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let (mut outer, _) = listener.accept().await?;
        tokio::spawn(async move {
            let mut inner = TcpStream::connect((Ipv4Addr::LOCALHOST, inner_port)).await?;
            outer.set_nodelay(true)?;
            inner.set_nodelay(true)?;
            copy_bidirectional(&mut outer, &mut inner).await
        });
    }
}
