# For the CollaSets that leave these fields unset.
defaults:
  # A number, or a percentage that is rounded down to at least 1.
  maxUnavailable: 25%
  # For a pod that a Service selects.
  operationDelay: 5s
  # Recreate lets an update give a pod new, empty PVCs.
  claimUpdatePolicy: Patch
