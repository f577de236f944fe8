# Lets the controller run commands in pods, which pools that recycle by Restart need.
allowExec: false

# Lets the controller read Nodes and manage PodDisruptionBudgets, which sandboxes with onNodeDrain: Move need.
watchNodes: false

# The namespace of the ConfigMap pool-assign-profiles. None is read if empty.
profilesNamespace: ""

# The namespace of the Secret with the keys that sign calls to task executors. It is the release's if empty.
# Shards in different namespaces must name the same one, and it must be closed to tenants.
executorKeyNamespace: ""

# Pausing a sandbox needs a registry for its snapshots.
snapshots:
  # Such as registry.example.com/sandboxes. Each namespace gets the repository <registry>/<namespace>.
  registry: ""
  # Allows plain HTTP, and TLS that cannot be verified.
  insecure: false
  # Allows a repository that needs credentials for a push, and lets anyone pull.
  allowPublic: false
  # Keeps the images of deleted snapshots and finished pauses in the registry.
  keepImages: false
  # The Secret for pushing, in the commit Jobs' namespace.
  pushSecret: ""
  # The Secret for pulling at a resume, in each sandbox's namespace.
  pullSecret: ""
  # The commit Jobs mount the node's containerd socket. Their namespace must allow the Pod Security level
  # privileged, and be closed to tenants. It is the release's if empty.
  jobNamespace: ""
  # Runs each Job in its sandbox's namespace instead, where the push Secret must then be too.
  jobInSandboxNamespace: false
  # A strategic merge patch of the Job's pod, whose container is called commit. The Job gets the pod's labels too.
  jobPodPatch: {}
  # How long a commit may take.
  jobTimeout: 10m
  # The path of containerd's socket on the nodes.
  containerdSocket: /var/run/containerd/containerd.sock
  # The name of the Job's image, which has the controller's registry and tag.
  committerRepository: drover-image-committer
  # Pins the Job's image, as in sha256:…
  committerDigest: ""
