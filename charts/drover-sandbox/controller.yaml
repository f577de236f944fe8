{{- $series := include "drover.series" . }}
{{- $snapshots := .Values.snapshots }}
group: &group sandbox.opensandbox.io
kinds: &kinds [batchsandboxes, pools, sandboxsnapshots]
editable: [batchsandboxes, batchsandboxes/scale, pools, sandboxsnapshots]
owners: *kinds

flags:
  profiles-namespace: {{ .Values.profilesNamespace | quote }}
  {{- if $snapshots.registry }}
  snapshot-registry: {{ $snapshots.registry | quote }}
  snapshot-registry-insecure: {{ $snapshots.insecure }}
  snapshot-push-secret: {{ $snapshots.pushSecret | quote }}
  resume-pull-secret: {{ $snapshots.pullSecret | quote }}
  commit-job-namespace: {{ $snapshots.jobNamespace | quote }}
  commit-job-timeout: {{ $snapshots.jobTimeout | quote }}
  containerd-socket-path: {{ $snapshots.containerdSocket | quote }}
  image-committer-image: {{ include "drover.image" (list . $snapshots.committerRepository) | quote }}
  {{- end }}

rules:
  - {apiGroups: [*group], resources: *kinds, verbs: [get, list, watch, patch]}
  - {apiGroups: [*group], resources: [batchsandboxes/status, pools/status, sandboxsnapshots/status], verbs: [patch]}
  - {apiGroups: [*group], resources: [batchsandboxes], verbs: [delete]}
  - {apiGroups: [*group], resources: [sandboxsnapshots], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  {{- if .Values.allowExec }}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  {{- end }}

roles:
  # The keys that sign calls to task executors. RBAC cannot limit a create to one name.
  - suffix: ":executor-keys"
    namespace: {{ .Release.Namespace | quote }}
    rules:
      - {apiGroups: [""], resources: [secrets], verbs: [create]}
      - {apiGroups: [""], resources: [secrets], resourceNames: [drover-executor-keys], verbs: [list, watch]}
  {{- if $snapshots.registry }}
  - suffix: ":commit"
    namespace: {{ $snapshots.jobNamespace | default .Values.watchNamespace | quote }}
    rules:
      - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
      # A dry run shows whether a Job's pod would be admitted.
      - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create]}
  {{- end }}
  {{- with .Values.profilesNamespace }}
  - suffix: ":profiles"
    namespace: {{ quote . }}
    rules:
      - {apiGroups: [""], resources: [configmaps], resourceNames: [pool-assign-profiles], verbs: [list, watch]}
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
