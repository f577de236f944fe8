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
{{- include "drover.bindRoles" (list . (include "drover.serviceAccount" .) (include "drover.roles" . | fromJsonArray)) }}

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
