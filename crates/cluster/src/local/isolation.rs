//! The network and mount namespaces of a cluster with a real node.
//!
//! The network has no external route, so an image pull or a probe can reach only the cluster.
//! Neither namespace is named, so both are destroyed, with their mounts and links, when their last
//! process exits.

use std::{
    fs::File,
    io,
    net::{Ipv4Addr, TcpListener},
    os::fd::AsFd,
    path::Path,
    process::Command,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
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

/// The script that sets up the new namespaces and then keeps them alive. `$1` is the cluster's
/// directory.
///
/// The node's components write to fixed paths, and a kubelet changes machine-wide kernel settings
/// when it starts. Each of those paths therefore gets a scratch copy that only this cluster sees.
const SETUP: &str = r#"
ip link set lo up
# With no address of its own, a bridge takes a pod's and changes it as pods go, which cuts off the others.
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
    } else if !cgroup::is_writable() {
        Some("the cgroups are read-only here")
    } else {
        None
    }
}

#[derive(Clone, Copy)]
pub(super) struct Isolation {
    holder_pid: u32,
}

/// Forwards a loopback port of the machine to a port inside the cluster, until it is dropped.
pub(crate) struct Forwarder {
    pub(super) port: u16,
    _stop: oneshot::Sender<()>,
}

impl Isolation {
    pub(super) async fn create(processes: &mut Processes<'_>) -> Result<Self> {
        let (directory, ready) = (
            processes.state.path(""),
            processes.state.directory().join("scratch/ready"),
        );
        let namespaces = ["--net", "--mount", "--propagation=private"];
        let holder_pid = processes.start(
            "unshare",
            &[
                &namespaces[..],
                &["sh", "-ec", SETUP, "sh", &directory, BRIDGE, NODE_IP],
            ]
            .concat(),
        )?;
        processes
            .until("unshare", |_| std::future::ready(ready.exists()))
            .await?;
        Ok(Self { holder_pid })
    }

    pub(super) fn enter(&self, program: &Path) -> Command {
        let mut command = command(
            "nsenter",
            [
                "--net",
                "--mount",
                "--target",
                &self.holder_pid.to_string(),
                "--",
            ],
        );
        command.arg(program);
        command
    }

    /// Starts forwarding to `inner_port`. A socket belongs to the network namespace of the thread
    /// that created it. The listener is therefore created on this thread, and the inner connections
    /// on a thread that has entered the cluster's namespace.
    pub(super) fn forward(&self, inner_port: u16) -> Result<Forwarder> {
        const ACTION: &str = "forward a port into the cluster";
        let network = File::open(format!("/proc/{}/ns/net", self.holder_pid)).context(ACTION)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context(ACTION)?;
        let port = listener.local_addr().context(ACTION)?.port();
        let (stop, stopped) = oneshot::channel();
        let serve = move || {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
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
