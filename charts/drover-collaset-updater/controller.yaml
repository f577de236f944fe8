# A parent chart's alias changes the chart's name, but not this one.
binary: drover-collaset-updater
example: collaset
group: &group apps.kusionstack.io
kinds: [collasets, operationjobs, poddecorations, podtransitionrules, resourcecontexts]
editable: [collasets, collasets/scale, operationjobs, poddecorations, podtransitionrules]
owners: [collasets, poddecorations]

flags:
  {{- with .Values.defaults }}
  default-max-unavailable: {{ .maxUnavailable | quote }}
  default-operation-delay: {{ .operationDelay }}
  default-claim-update-policy: {{ .claimUpdatePolicy }}
  default-pre-pull: {{ ne .prePull false }}
  {{- end }}
  watch-nodes: {{ .Values.watchNodes | default false }}
  webhook-hosts: {{ join "," .Values.webhookHosts | quote }}

rules:
  - {apiGroups: [*group], resources: [collasets, poddecorations, podtransitionrules], verbs: [get, list, watch, patch]}
  - {apiGroups: [*group], resources: [collasets/status, operationjobs/status, poddecorations/status, podtransitionrules/status], verbs: [patch]}
  - {apiGroups: [*group], resources: [operationjobs], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [*group], resources: [resourcecontexts], verbs: &all [get, list, watch, create, patch, delete]}
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: *all}
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: *all}
  - {apiGroups: [""], resources: [pods/status, pods/resize], verbs: [patch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  {{- if .Values.watchNodes }}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, create, patch, delete]}

roles:
  - suffix: ":nodes"
    namespace: ""
    rules:
      - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- end }}
