# The defaults for the CollaSets that leave these fields unset.
defaults:
  # How many pods an update may take out of service: a number, or a percentage that is rounded down to at least 1.
  maxUnavailable: 25%
  # How long a pod that a Service selects drains before its update.
  operationDelay: 5s
  # Recreate lets an update give a pod new, empty PVCs.
  claimUpdatePolicy: Patch
  # Keeps a pod in service until its node has pulled the new images.
  prePull: true

# Lets the controller read Nodes and manage PodDisruptionBudgets, which sets with onNodeDrain: Replace need.
watchNodes: false

# The hosts that the webhooks of PodTransitionRules may call, each as HOST or HOST:PORT.
webhookHosts: []
