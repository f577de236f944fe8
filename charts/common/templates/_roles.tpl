{{/* The roles that the controller needs, as JSON. A role without a namespace is a ClusterRole. */}}
{{- define "drover.roles" -}}
{{- $controller := include "drover.controller" . | fromYaml }}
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
{{- toJson $roles }}
{{- end }}

{{/* Takes the root, the name of a ServiceAccount and a list of roles. Creates the roles, and binds them to the account. */}}
{{- define "drover.bindRoles" -}}
{{- $root := first . }}
{{- $account := index . 1 }}
{{- range index . 2 }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" (print (include "drover.qualifiedName" $root) .suffix) "labels" (include "drover.labels" $root | fromYaml) }}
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
    name: {{ quote $account }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}
{{- end }}
