# The defaults for the CollaSets that leave these fields unset.
defaults:
  # How many pods an update may take out of service at once, as a number or a percentage. A percentage is
  # rounded down, but is at least 1 pod.
  maxUnavailable: 25%
  # How long a pod stays out of service before it is updated or deleted, so that its connections can end.
  # Applies only to pods that a Service selects.
  operationDelay: 5s
  # Either Patch or Recreate. With Patch, an update that would need new PVCs waits. With Recreate, the update
  # gives the pod new, empty PVCs.
  claimUpdatePolicy: Patch
  # Keeps a pod in service until its node has pulled the new images.
  prePull: true

# Lets the controller read Nodes and manage PodDisruptionBudgets. Needed for `onNodeDrain: Replace`.
watchNodes: false

# The hosts that the webhooks of PodTransitionRules may call, each as HOST or HOST:PORT. If empty, no webhook is called.
webhookHosts: []
