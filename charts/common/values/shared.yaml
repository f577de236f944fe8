image:
  # The registry and path to which you pushed the images, such as registry.example.com/drover.
  registry: ""
  # The image's name in that registry.
  repository: CHART
  # The image's tag. If empty, the chart's appVersion is used.
  tag: ""
  # Pins the image to a digest (sha256:…). The node then ignores the tag.
  digest: ""
  # The image pull policy. One of Always, IfNotPresent and Never.
  pullPolicy: IfNotPresent
# The Secrets for pulling the image, in the format of a pod's imagePullSecrets.
imagePullSecrets: []

crds:
  # Installs and upgrades the CRDs. They stay when the chart is uninstalled.
  enabled: true

# Confines the controller and its permissions to this namespace. If empty, the controller serves all namespaces.
watchNamespace: ""
# Serves only the objects that match this label selector, written as for `kubectl get -l`. If empty, all are served.
watchLabelSelector: ""

# The number of controller pods. One pod is the leader, and the others stand by. If null, the number is 2, or 1
# if leaderElection is false.
replicas: null
# Elects a leader through a Lease, so that only one replica acts at a time. Required for more than one replica.
leaderElection: true
# Creates a PodDisruptionBudget that lets only one replica be evicted at a time. Has no effect with one replica.
disruptionBudget: true

priorityClass:
  # Creates a PriorityClass for the controller, unless priorityClassName or watchNamespace is set.
  create: true
  # The priority of that PriorityClass. The field is immutable, so delete the PriorityClass before you change it.
  value: 1000000
# The name of an existing PriorityClass to use instead of creating one.
priorityClassName: ""

flowSchema:
  # Creates a FlowSchema that gives the controller's Lease requests the priority level leader-election. On a busy
  # API server, the renewals of the Lease then do not queue behind other requests.
  enabled: false

serviceAccount:
  # Creates the controller's ServiceAccount.
  create: true
  # The ServiceAccount's name. If empty, it has the same name as the release's other objects.
  name: ""
  # Annotations for the ServiceAccount.
  annotations: {}

rbac:
  # Creates the roles and their bindings.
  create: true
  # Grants update on the finalizers subresource of the controller's kinds. On OpenShift, the controller needs this
  # permission to create pods and other objects that have an owner reference.
  ownerFinalizers: true
  aggregateTo:
    # Lets Kubernetes' view, edit and admin roles read the controller's custom resources.
    view: true
    # Lets the edit and admin roles write the controller's custom resources. Users with those roles can then run
    # pods through the controller, and take pods from pools.
    edit: false

test:
  # Lets `helm test` run `kubectl drover check`, under a read-only ServiceAccount of its own. It needs rbac.create and serviceAccount.create.
  enabled: true
  # The name of the plugin's image in image.registry.
  repository: kubectl-drover
  # Pins the plugin's image.
  digest: ""

log:
  # The log level. One of error, warn, info, debug and trace.
  level: info
  # The log format. Either json or console.
  format: json

# The controller's requests and limits. Its memory grows with the number of objects. See docs/production.md for figures.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 512Mi}

# The pod's security context. It names no UID, so that OpenShift can assign one.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

networkPolicy:
  # Creates a NetworkPolicy that allows only the traffic that the controller needs. Required if the namespace
  # denies all traffic by default.
  enabled: false
  # Who may read the metrics, in the format of a NetworkPolicy's `from`. If empty, anyone may.
  metricsFrom: []
  # The ports on which the API server listens. `kubectl get endpointslice kubernetes -n default` shows them.
  apiServerPorts: [443, 6443]
  # The API server's addresses, in the format of a NetworkPolicy's `to`. If empty, any address is allowed on those ports.
  apiServerTo: []

serviceMonitor:
  # Creates a ServiceMonitor. The CRDs of the Prometheus operator must be installed.
  enabled: false
  # The time between scrapes.
  interval: 30s
  # The labels by which Prometheus selects the ServiceMonitor.
  labels: {}
podMonitor:
  # Creates a PodMonitor. Use it instead of the ServiceMonitor.
  enabled: false
  # The time between scrapes.
  interval: 30s
  # The labels by which Prometheus selects the PodMonitor.
  labels: {}
alerts:
  # Creates a PrometheusRule with the controller's alerts.
  enabled: false
  # The labels by which Prometheus selects the PrometheusRule.
  labels: {}
  # Where your team reads the manual's troubleshooting page. Each alert links to its section there.
  runbookUrl: docs/troubleshooting.md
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
# How the replicas are spread over nodes and zones. A constraint without a labelSelector selects this release's pods.
topologySpreadConstraints:
  - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
# Extra flags for the controller. They override the flags that the chart sets.
extraArgs: []
# Extra environment variables for the controller, in the format of a container's env.
extraEnv: []
# Extra volumes for the pods.
extraVolumes: []
# Extra volume mounts for the controller's container.
extraVolumeMounts: []
# Extra objects to install with the release. Each entry is a manifest or a string, and is rendered as a Helm template.
extraObjects: []
# Replaces the name of the release's objects.
fullnameOverride: ""
