# Lets the controller run commands in pods (pods/exec). Needed for Pools whose recycleStrategy is Restart.
allowExec: false

# Lets the controller read Nodes and manage PodDisruptionBudgets. Needed for `onNodeDrain: Move`.
watchNodes: false

# The namespace of the ConfigMap pool-assign-profiles, which says how a Pool is chosen for `poolRef: "*"`.
# If empty, the controller uses its built-in rules.
profilesNamespace: ""

# The namespace of the Secret whose keys sign calls to task executors. If empty, the release's namespace is used.
# All shards must use the same namespace. Do not let tenants read Secrets or create pods there.
executorKeyNamespace: ""

# Settings for snapshots, and for pauses that save a sandbox's files. Both are off until you set a registry.
snapshots:
  # Where snapshots are pushed, such as registry.example.com/sandboxes. Each namespace gets the repository
  # <registry>/<namespace>.
  registry: ""
  # Allows a registry that uses plain HTTP, or whose TLS certificate cannot be verified.
  insecure: false
  # Allows pushing to a public repository, from which anyone can pull the sandboxes' files.
  allowPublic: false
  # Never deletes images from the registry. If false, the images of deleted snapshots and finished pauses are
  # deleted once nothing uses them.
  keepImages: false
  # The name of the Secret with the credentials for pushing snapshots. It must be in the snapshot Jobs' namespace.
  pushSecret: ""
  # The name of the image pull Secret for resumed and forked sandboxes. It must be in each sandbox's namespace.
  pullSecret: ""
  # The namespace of the Jobs that take snapshots. If empty, the release's namespace is used. The Jobs mount the
  # node's containerd socket, so the namespace must allow the Pod Security level privileged. Keep tenants out of it.
  jobNamespace: ""
  # Runs each snapshot Job in its sandbox's namespace instead of jobNamespace. Each such namespace then needs the
  # push Secret, and must allow privileged pods.
  jobInSandboxNamespace: false
  # A strategic merge patch for the pod of each snapshot Job. The pod's container is called commit. Labels in the
  # patch are also set on the Job.
  jobPodPatch: {}
  # How long a snapshot Job may run before the snapshot fails.
  jobTimeout: 10m
  # The path of containerd's socket on the nodes.
  containerdSocket: /var/run/containerd/containerd.sock
  # The name of the snapshot Jobs' image. Its registry and tag are the same as the controller's.
  committerRepository: drover-image-committer
  # Pins the snapshot Jobs' image to a digest, such as sha256:…
  committerDigest: ""
