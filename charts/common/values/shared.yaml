image:
  # Where you have pushed the images, such as registry.example.com/drover. None is published.
  registry: ""
  repository: CHART
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

crds:
  # They are upgraded with the chart, and stay when it is uninstalled.
  enabled: true

# The one namespace to serve and to have permissions in. All if empty.
watchNamespace: ""
# The objects to act on, as in `kubectl get -l`.
watchLabelSelector: ""

# One replica works, and the others stand by.
replicas: 1
leaderElection: true
# With more than one replica, let only one be evicted at a time.
disruptionBudget: true

serviceAccount:
  create: true
  name: ""
  annotations: {}

rbac:
  create: true
  # For clusters with the admission plugin OwnerReferencesPermissionEnforcement, such as OpenShift.
  ownerFinalizers: false
  # Adds the kinds to Kubernetes' own roles. Whoever may edit them can run pods, or take them.
  aggregateTo:
    view: true
    edit: false

log:
  level: info
  format: json

resources:
  requests: {cpu: 20m, memory: 32Mi}
  limits: {memory: 512Mi}

podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

# For the Prometheus operator, whose CRDs must be installed.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

extraArgs: []
extraEnv: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
fullnameOverride: ""
