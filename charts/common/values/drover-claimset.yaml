binder:
  # With false, only sets are served and no pod is written.
  enabled: true
  migrationDelay: 15s
  drainMinDelay: 15s
  drainTimeout: 5m
