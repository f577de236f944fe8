image:
  # Where the images are, such as registry.example.com/drover.
  registry: ""
  # The image's name in that registry.
  repository: CHART
  # The image's tag. It is the chart's appVersion if empty.
  tag: ""
  # Pins the image, as in sha256:… The node then ignores the tag.
  digest: ""
  # When the node pulls the image.
  pullPolicy: IfNotPresent
# The Secrets for pulling the image, as in a pod.
imagePullSecrets: []

crds:
  # Installs and upgrades the CRDs. They stay when the chart is uninstalled.
  enabled: true

# The one namespace to serve and to have permissions in. All if empty.
watchNamespace: ""
# The objects to act on, as in `kubectl get -l`.
watchLabelSelector: ""

# One replica works, and the others stand by. If null, there are 2 with leaderElection and else 1.
replicas: null
# Lets a replica work only while it holds a Lease.
leaderElection: true
# With more than one replica, lets only one be evicted at a time.
disruptionBudget: true

priorityClass:
  # Creates a PriorityClass for the controller, unless priorityClassName or watchNamespace is set.
  create: true
  # The priority. Kubernetes cannot change it, so delete the PriorityClass before you change this value.
  value: 1000000
# An existing PriorityClass for the controller.
priorityClassName: ""

flowSchema:
  # Gives the Lease's requests the API priority level leader-election, so that they do not queue behind other work.
  enabled: false

serviceAccount:
  # Creates the controller's ServiceAccount.
  create: true
  # The account's name. It is the release's full name if empty.
  name: ""
  # The annotations of the account.
  annotations: {}

rbac:
  # Creates the roles and their bindings.
  create: true
  # Grants update on the owners' finalizers, without which the controller can create nothing on OpenShift.
  ownerFinalizers: true
  aggregateTo:
    # Lets Kubernetes' view, edit and admin roles read the kinds.
    view: true
    # Lets the edit and admin roles write the kinds. Whoever may do that can run pods, or take them.
    edit: false

log:
  # One of error, warn, info, debug and trace.
  level: info
  # Either json or console.
  format: json

# The controller's resources. Memory grows with the objects that it watches; docs/operations.md has the figures.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 512Mi}

# The pod's security context. It names no UID, so that OpenShift can assign one.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

networkPolicy:
  # Limits the controller's traffic to what it needs. In a namespace that denies all traffic, it allows that much.
  enabled: false
  # The peers that may read the metrics, as in a NetworkPolicy's from. Anyone if empty.
  metricsFrom: []
  # The ports of the API server's own addresses, as `kubectl get endpointslice kubernetes -n default` shows them.
  apiServerPorts: [443, 6443]
  # The peers that are the API server, as in a NetworkPolicy's to. Any address if empty.
  apiServerTo: []

serviceMonitor:
  # Creates a ServiceMonitor. The CRDs of the Prometheus operator must be installed.
  enabled: false
  # The time between scrapes.
  interval: 30s
  # The labels by which Prometheus selects the ServiceMonitor.
  labels: {}
podMonitor:
  # Creates a PodMonitor, in place of the ServiceMonitor.
  enabled: false
  # The time between scrapes.
  interval: 30s
  # The labels by which Prometheus selects the PodMonitor.
  labels: {}
alerts:
  # Creates a PrometheusRule.
  enabled: false
  # The labels by which Prometheus selects the PrometheusRule.
  labels: {}
dashboard:
  # Creates a ConfigMap with a dashboard, for Grafana's sidecar.
  enabled: false
  # The labels by which the sidecar selects the ConfigMap.
  labels: {grafana_dashboard: "1"}

# Labels for every object of the release, and for the pods.
commonLabels: {}
# Labels for the pods.
podLabels: {}
# Annotations for the pods.
podAnnotations: {}
# The pods' node selector.
nodeSelector: {}
# The pods' tolerations.
tolerations: []
# The pods' affinity.
affinity: {}
# How the replicas are spread. A constraint without a labelSelector gets the release's.
topologySpreadConstraints:
  - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
# Further flags for the controller.
extraArgs: []
# Further variables for the controller, as in a container's env.
extraEnv: []
# Further volumes for the pods.
extraVolumes: []
# Further volume mounts for the controller's container.
extraVolumeMounts: []
# Further objects for the release. Each is a manifest or a string, and is rendered as a template.
extraObjects: []
# Replaces the name of the release's objects.
fullnameOverride: ""
