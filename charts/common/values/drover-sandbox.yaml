# Lets the controller run commands in pods, which pools that recycle by Restart need.
allowExec: false

# The namespace of the ConfigMap pool-assign-profiles. None is read if empty.
profilesNamespace: ""

# Pausing a sandbox needs a registry for its snapshots.
snapshots:
  registry: ""
  insecure: false
  pushSecret: ""
  pullSecret: ""
  # The commit Jobs mount the node's containerd socket. They run in the sandbox's namespace if empty.
  jobNamespace: ""
  jobTimeout: 10m
  containerdSocket: /var/run/containerd/containerd.sock
  # With the controller's registry and tag.
  committerRepository: drover-image-committer
