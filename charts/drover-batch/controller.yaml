# A parent chart's alias changes the chart's name, but not this one.
binary: drover-batch
example: batch
group: &group radix.equinor.com
kinds: &kinds [radixbatches]
editable: *kinds
owners: *kinds

flags:
  platform: {{ .Values.radix.platform }}
  scope: {{ .Values.radix.scope }}

rules:
  - {apiGroups: [*group], resources: *kinds, verbs: [get, list, watch, delete]}
  - {apiGroups: [*group], resources: [radixbatches/status], verbs: [patch]}
  # The API server asks for the permission before it says that a kind is not installed.
  - {apiGroups: [*group], resources: [radixdeployments], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  # A finalizer keeps a pod until the batch's status says how it ended.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, delete]}
  # An array reads its items from ConfigMaps, and results are stored in ConfigMaps.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch]}
  {{- if .Values.allowSecrets }}
  - {apiGroups: [""], resources: [secrets], verbs: [get{{ if .Values.radix.components }}, list{{ end }}]}
  {{- end }}
  {{- if .Values.radix.components }}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get]}
  - {apiGroups: [secrets-store.csi.x-k8s.io], resources: [secretproviderclasses], verbs: [list]}
  {{- end }}

roles:
  {{- if .Values.radix.components }}
  - suffix: ":registrations"
    namespace: ""
    rules:
      - {apiGroups: [*group], resources: [radixregistrations], verbs: [get]}
  {{- end }}
