{{- $controller := include "drover.controller" . | fromYaml }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "drover.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "drover.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if .Values.rbac.create }}
{{- $rules := append $controller.rules (dict "apiGroups" (list "events.k8s.io") "resources" (list "events") "verbs" (list "create")) }}
{{- if .Values.rbac.ownerFinalizers }}
{{- $finalizers := list }}
{{- range $controller.owners }}{{ $finalizers = append $finalizers (printf "%s/finalizers" .) }}{{ end }}
{{- $rules = append $rules (dict "apiGroups" (list $controller.group) "resources" $finalizers "verbs" (list "update")) }}
{{- end }}
{{- $roles := prepend ($controller.roles | default list) (dict "suffix" "" "namespace" .Values.watchNamespace "rules" $rules) }}
{{- if .Values.leaderElection }}
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "get" "list" "watch" "create" "update") }}
{{- $roles = append $roles (dict "suffix" ":leader" "namespace" (.Values.watchNamespace | default .Release.Namespace) "rules" (list $leases)) }}
{{- end }}

{{- range $roles }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" (print (include "drover.qualifiedName" $) .suffix) "labels" (include "drover.labels" $ | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $metadata.name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "drover.serviceAccount" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}

{{- /* Kubernetes' edit and admin roles include its view role, and admin includes edit. */}}
{{- $read := dict "resources" $controller.kinds "verbs" (list "get" "list" "watch") }}
{{- $write := dict "resources" $controller.editable "verbs" (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $rule := dict "view" $read "edit" $write }}
{{- if get $.Values.rbac.aggregateTo $role }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s" (include "drover.qualifiedName" $) $role | quote }}
  labels:
    {{- include "drover.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  {{- list (set $rule "apiGroups" (list $controller.group)) | toYaml | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
