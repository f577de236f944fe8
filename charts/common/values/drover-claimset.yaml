binder:
  # Serves pools, and binds claims to pods. With false, only sets are served and no pod is written.
  enabled: true
  # How long a claim that moves to another pod holds both pods.
  migrationDelay: 15s
  # The shortest drain of a released pod.
  drainMinDelay: 15s
  # The longest drain of a released pod.
  drainTimeout: 5m

# Lets the controller read Nodes and manage PodDisruptionBudgets, which onNodeDrain: Move and spreadOverZones need.
watchNodes: false
