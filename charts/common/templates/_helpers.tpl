{{/* These are the same in all of Drover's charts, so that a parent chart can hold several. */}}

{{- define "drover.name" -}}
{{- $default := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $default | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* For an object outside the release's namespace, where a release of the same name may have one too. */}}
{{- define "drover.qualifiedName" -}}
{{ .Release.Namespace }}:{{ include "drover.name" . }}
{{- end }}

{{- define "drover.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "drover.labels" -}}
{{ include "drover.selector" . }}
app.kubernetes.io/part-of: drover
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root, and optionally more labels. */}}
{{- define "drover.metadata" -}}
{{- $root := first . -}}
name: {{ include "drover.name" $root | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "drover.labels" $root | nindent 2 }}
  {{- range rest . }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{- define "drover.serviceAccount" -}}
{{- if .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default (include "drover.name" .) }}
{{- else -}}
{{ required "serviceAccount.name is required when serviceAccount.create is false" .Values.serviceAccount.name }}
{{- end -}}
{{- end }}

{{/* Takes the root and a repository. */}}
{{- define "drover.image" -}}
{{- $root := first . -}}
{{- with $root.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion -}}
{{- end }}

{{/* What is particular to the chart: its kinds, flags, permissions, alerts and panels. */}}
{{- define "drover.controller" -}}
{{ tpl (.Files.Get "controller.yaml") . }}
{{- end }}

{{/* The label matchers of the release's series. */}}
{{- define "drover.series" -}}
job="{{ include "drover.name" . }}",namespace="{{ .Release.Namespace }}"
{{- end }}
