//! The network and mount namespaces of a cluster with a real node.
//!
//! The network has no route out, so a pull or a probe can reach nothing but the cluster. Neither
//! namespace has a name, so both vanish, with all their mounts and links, with their last process.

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
    error::Attempt,
};

pub(crate) const NODE_IP: &str = "10.88.0.1";
pub(super) const POD_NETWORK: &str = "10.88.0.0/16";
pub(super) const BRIDGE: &str = "cni0";

/// Runs in the new namespaces, with the cluster's directory as `$1`, and then holds them open.
///
/// The node's parts write to fixed paths, and a kubelet rewrites machine-wide kernel settings when
/// it starts, so each of those gets a scratch copy that only this cluster sees.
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

/// Why this machine cannot have a real node, if it cannot.
pub(super) async fn obstacle() -> Option<&'static str> {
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
    holder: u32,
}

/// A port on the machine's loopback that leads to one inside the cluster, until this is dropped.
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
        let holder = processes.start(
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
        Ok(Self { holder })
    }

    pub(super) fn enter(&self, program: &Path) -> Command {
        let mut command = command(
            "nsenter",
            [
                "--net",
                "--mount",
                "--target",
                &self.holder.to_string(),
                "--",
            ],
        );
        command.arg(program);
        command
    }

    /// A socket belongs to the network of the thread that made it. So the listener is made here,
    /// and the connections to `inner_port` by a thread that has moved into the cluster's network.
    pub(super) fn forward(&self, inner_port: u16) -> Result<Forwarder> {
        const ACTION: &str = "forward a port into the cluster";
        let network = File::open(format!("/proc/{}/ns/net", self.holder)).attempt(ACTION)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).attempt(ACTION)?;
        let port = listener.local_addr().attempt(ACTION)?.port();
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
