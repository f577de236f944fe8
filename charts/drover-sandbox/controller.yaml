{{- $series := include "drover-sandbox.series" . }}
{{- /* With --reuse-values, Helm leaves out the values that the installed chart did not have. */}}
{{- $defaults := dict "allowPublic" false "keepImages" false "jobInSandboxNamespace" false "jobPodPatch" dict }}
{{- $snapshots := deepCopy .Values.snapshots }}
{{- range $name, $default := $defaults }}
{{- $_ := set $snapshots $name (get $snapshots $name | default $default) }}
{{- end }}
{{- $keyNamespace := .Values.executorKeyNamespace | default .Release.Namespace }}
{{- $jobNamespace := ternary "" ($snapshots.jobNamespace | default .Release.Namespace) $snapshots.jobInSandboxNamespace }}
{{- if and $snapshots.jobNamespace $snapshots.jobInSandboxNamespace }}
{{- fail "set only one of snapshots.jobNamespace and snapshots.jobInSandboxNamespace" }}
{{- end }}
{{- $patch := deepCopy $snapshots.jobPodPatch }}
{{- if and (regexMatch "^(localhost|127\\.[0-9.]+|\\[::1\\])(:|/|$)" $snapshots.registry) (not (dig "spec" "hostNetwork" false $patch)) }}
{{- fail "snapshots.registry is a loopback address, which a commit Job's pod cannot push to; use one that both pods and nodes reach" }}
{{- end }}
{{- /* The committer's image is in the same registry as the controller's. */}}
{{- if and .Values.imagePullSecrets (eq $jobNamespace .Release.Namespace) }}
{{- $patch = merge $patch (dict "spec" (dict "imagePullSecrets" .Values.imagePullSecrets)) }}
{{- end }}
# A parent chart's alias changes the chart's name, but not this one.
binary: drover-sandbox
example: sandbox
group: &group sandbox.opensandbox.io
kinds: &kinds [batchsandboxes, pools, sandboxsnapshots]
editable: [batchsandboxes, batchsandboxes/scale, pools, sandboxsnapshots]
owners: *kinds

flags:
  executor-key-namespace: {{ quote $keyNamespace }}
  profiles-namespace: {{ .Values.profilesNamespace | quote }}
  watch-nodes: {{ .Values.watchNodes | default false }}
  {{- if $snapshots.registry }}
  snapshot-keep-images: {{ $snapshots.keepImages }}
  snapshot-registry: {{ $snapshots.registry | quote }}
  snapshot-registry-insecure: {{ $snapshots.insecure }}
  snapshot-registry-allow-public: {{ $snapshots.allowPublic }}
  snapshot-push-secret: {{ $snapshots.pushSecret | quote }}
  resume-pull-secret: {{ $snapshots.pullSecret | quote }}
  commit-job-namespace: {{ quote $jobNamespace }}
  commit-job-in-sandbox-namespace: {{ $snapshots.jobInSandboxNamespace }}
  {{- with $patch }}
  commit-job-pod-patch: {{ toJson . | quote }}
  {{- end }}
  commit-job-timeout: {{ $snapshots.jobTimeout | quote }}
  containerd-socket-path: {{ $snapshots.containerdSocket | quote }}
  image-committer-image: {{ include "drover-sandbox.image" (list . $snapshots.committerRepository $snapshots.committerDigest) | quote }}
  {{- end }}

rules:
  - {apiGroups: [*group], resources: *kinds, verbs: [get, list, watch, patch]}
  - {apiGroups: [*group], resources: [batchsandboxes/status, pools/status, sandboxsnapshots/status], verbs: [patch]}
  - {apiGroups: [*group], resources: [batchsandboxes], verbs: [delete]}
  - {apiGroups: [*group], resources: [sandboxsnapshots], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  # An idle sandbox's requests are lowered in place.
  - {apiGroups: [""], resources: [pods/resize], verbs: [patch]}
  # The results of tasks.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [services, persistentvolumeclaims], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch, delete]}
  {{- if .Values.watchNodes }}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
  {{- end }}
  {{- if .Values.allowExec }}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  {{- end }}

roles:
  # The keys that sign calls to task executors. RBAC cannot limit a create to one name.
  - suffix: ":executor-keys"
    namespace: {{ quote $keyNamespace }}
    rules:
      - {apiGroups: [""], resources: [secrets], verbs: [create]}
      - {apiGroups: [""], resources: [secrets], resourceNames: [drover-executor-keys], verbs: [list, watch]}
  {{- if $snapshots.registry }}
  - suffix: ":commit"
    namespace: {{ $jobNamespace | default .Values.watchNamespace | quote }}
    rules:
      - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
      # A dry run shows whether a Job's pod would be admitted.
      - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create]}
      # Only events say why a Job's pod cannot start, as when the node has no such socket.
      - {apiGroups: [""], resources: [events], verbs: [list, watch]}
      # The images that are yet to be deleted from the registry are listed in ConfigMaps.
      - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  {{- end }}
  {{- if .Values.watchNodes }}
  - suffix: ":nodes"
    namespace: ""
    rules:
      - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- end }}
  {{- with .Values.profilesNamespace }}
  - suffix: ":profiles"
    namespace: {{ quote . }}
    rules:
      - {apiGroups: [""], resources: [configmaps], resourceNames: [pool-assign-profiles], verbs: [list, watch]}
  {{- end }}

# The task executors, and the idle probes, which can be on any port of a sandbox's pod.
egress:
  - to: [{namespaceSelector: {}}]
    ports: [{protocol: TCP, port: 5758}]
  {{- range $label := list "batch-sandbox.sandbox.opensandbox.io/name" "sandbox.opensandbox.io/pool-name" }}
  - to: [{namespaceSelector: {}, podSelector: {matchExpressions: [{key: {{ $label }}, operator: Exists}]}}]
    ports: [{protocol: TCP}]
  {{- end }}

# Prometheus calls a series' own namespace exported_namespace.
alerts:
  - alert: DroverPoolExhausted
    expr: drover_pool_waiting_sandboxes{ {{- $series -}} } > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Sandboxes keep waiting for the pods of a pool.

panels:
  - title: Pods of pools
    unit: short
    expr: sum by (exported_namespace, pool, state) (drover_pool_pods{ {{- $series -}} })
  - title: Sandboxes that wait for a pool
    unit: short
    expr: sum by (exported_namespace, pool) (drover_pool_waiting_sandboxes{ {{- $series -}} })
  - title: Time to a grant, 99th percentile
    unit: s
    expr: histogram_quantile(0.99, sum by (exported_namespace, pool, le) (rate(drover_pool_time_to_grant_seconds_bucket{ {{- $series -}} }[5m])))
