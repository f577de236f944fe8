{{- $series := include "drover-claimset.series" . }}
example: claimset
group: &group core.matrixorigin.io
kinds: &kinds [cnclaims, cnclaimsets]
editable: [cnclaims, cnclaimsets, cnclaimsets/scale]
owners: *kinds

flags:
  binder: {{ .Values.binder.enabled }}
  migration-delay: {{ .Values.binder.migrationDelay }}
  drain-min-delay: {{ .Values.binder.drainMinDelay }}
  drain-timeout: {{ .Values.binder.drainTimeout }}

rules:
  - {apiGroups: [*group], resources: *kinds, verbs: [get, list, watch, patch]}
  - {apiGroups: [*group], resources: [cnclaims], verbs: [create, delete]}
  - {apiGroups: [*group], resources: [cnclaimsets/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  {{- if .Values.binder.enabled }}
  - {apiGroups: [*group], resources: [cnclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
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
