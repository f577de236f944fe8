{{- $series := include "drover-claimset.series" . }}
# A parent chart's alias changes the chart's name, but not this one.
binary: drover-claimset
example: claimset
group: &group core.matrixorigin.io
kinds: &kinds [cnclaims, cnclaimsets, cnpools]
editable: [cnclaims, cnclaimsets, cnclaimsets/scale, cnpools]
owners: *kinds

flags:
  binder: {{ .Values.binder.enabled }}
  migration-delay: {{ .Values.binder.migrationDelay }}
  drain-min-delay: {{ .Values.binder.drainMinDelay }}
  drain-timeout: {{ .Values.binder.drainTimeout }}
  watch-nodes: {{ .Values.watchNodes | default false }}

rules:
  - {apiGroups: [*group], resources: *kinds, verbs: [get, list, watch, patch]}
  - {apiGroups: [*group], resources: [cnclaims], verbs: [create, delete]}
  - {apiGroups: [*group], resources: [cnclaimsets/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  {{- if .Values.watchNodes }}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
  {{- end }}
  {{- if .Values.binder.enabled }}
  - {apiGroups: [*group], resources: [cnclaims/status, cnpools/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get, list, watch]}
  {{- if .Values.rbac.ownerFinalizers }}
  # A pod that is reused goes back to its ReplicaSet.
  - {apiGroups: [apps], resources: [replicasets/finalizers], verbs: [update]}
  {{- end }}

# Prometheus calls a series' own namespace exported_namespace.
alerts:
  - alert: DroverClaimsPending
    expr: drover_claims{ {{- $series -}} ,phase="Pending"} > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Claims keep waiting for pods. Their conditions say why.

panels:
  - title: Claims
    unit: short
    expr: sum by (exported_namespace, phase) (drover_claims{ {{- $series -}} })
  - title: Time to a binding, 99th percentile
    unit: s
    expr: histogram_quantile(0.99, sum by (le) (rate(drover_claim_time_to_bind_seconds_bucket{ {{- $series -}} }[5m])))
  {{- end }}

{{- if .Values.watchNodes }}

roles:
  - suffix: ":nodes"
    namespace: ""
    rules:
      - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
{{- end }}
