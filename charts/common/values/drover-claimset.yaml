binder:
  # Serves CNPools, and binds claims to pods. If false, the controller serves only CNClaimSets and changes no pod.
  enabled: true
  # How long a claim keeps its old pod after it has moved to a new pod.
  migrationDelay: 15s
  # The minimum time that a released pod gets to finish its work, before it is deleted or returns to its pool.
  drainMinDelay: 15s
  # The maximum time that a released pod gets to finish its work. A pod that still reports work is then deleted.
  drainTimeout: 5m

# Lets the controller read Nodes and manage PodDisruptionBudgets. Needed for `onNodeDrain: Move` and spreadOverZones.
watchNodes: false
