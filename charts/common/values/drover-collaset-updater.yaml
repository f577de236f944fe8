# The defaults for the CollaSets that leave these fields unset.
defaults:
  # How many pods an update may take out of service: a number, or a percentage that is rounded down to at least 1.
  maxUnavailable: 25%
  # How long a pod that a Service selects drains before its update.
  operationDelay: 5s
  # Recreate lets an update give a pod new, empty PVCs.
  claimUpdatePolicy: Patch
