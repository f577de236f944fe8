example: collaset
group: &group apps.kusionstack.io
kinds: [collasets, poddecorations, podtransitionrules, resourcecontexts]
editable: [collasets, collasets/scale, poddecorations, podtransitionrules]
owners: [collasets, poddecorations]

flags:
  {{- with .Values.defaults }}
  default-max-unavailable: {{ .maxUnavailable | quote }}
  default-operation-delay: {{ .operationDelay }}
  default-claim-update-policy: {{ .claimUpdatePolicy }}
  {{- end }}

rules:
  - {apiGroups: [*group], resources: [collasets, poddecorations, podtransitionrules], verbs: [get, list, watch, patch]}
  - {apiGroups: [*group], resources: [collasets/status, poddecorations/status, podtransitionrules/status], verbs: [patch]}
  - {apiGroups: [*group], resources: [resourcecontexts], verbs: &all [get, list, watch, create, patch, delete]}
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: *all}
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: *all}
  - {apiGroups: [""], resources: [pods/status, pods/resize], verbs: [patch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
