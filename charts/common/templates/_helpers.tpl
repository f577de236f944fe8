{{/* In each chart's copy these names start with the chart's name, because all charts in a parent chart share them. */}}

{{- define "drover.name" -}}
{{- $default := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $default | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* For an object outside the release's namespace, where a release of the same name may have one too. */}}
{{- define "drover.qualifiedName" -}}
{{ .Release.Namespace }}:{{ include "drover.name" . }}
{{- end }}

{{/* The same, for a kind whose names must be DNS subdomains. */}}
{{- define "drover.clusterName" -}}
{{ include "drover.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* The name of the release's PriorityClass, if it has one. A release for one namespace needs no rights outside namespaces. */}}
{{- define "drover.ownPriorityClass" -}}
{{- if and (.Values.priorityClass).create (not .Values.priorityClassName) (not .Values.watchNamespace) -}}
{{ include "drover.clusterName" . }}
{{- end -}}
{{- end }}

{{- define "drover.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The chart's own labels win over commonLabels, so that the selector always matches. */}}
{{- define "drover.labels" -}}
{{- $own := dict "app.kubernetes.io/part-of" "drover" "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service -}}
{{ merge (include "drover.selector" . | fromYaml) $own (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes the root, and optionally more labels. */}}
{{- define "drover.metadata" -}}
{{- $root := first . -}}
name: {{ include "drover.name" $root | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- $labels := include "drover.labels" $root | fromYaml }}
  {{- range rest . }}{{ $labels = mergeOverwrite $labels (. | default dict) }}{{ end }}
  {{- toYaml $labels | nindent 2 }}
{{- end }}

{{- define "drover.serviceAccount" -}}
{{- if .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default (include "drover.name" .) }}
{{- else -}}
{{ required "serviceAccount.name is required when serviceAccount.create is false" .Values.serviceAccount.name }}
{{- end -}}
{{- end }}

{{/* Takes the root, a repository and a digest, which may be empty. */}}
{{- define "drover.image" -}}
{{- $root := first . -}}
{{- with $root.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ index . 1 }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}{{ with index . 2 }}@{{ . }}{{ end -}}
{{- end }}

{{/* What is particular to the chart: its kinds, flags, permissions, alerts and panels. */}}
{{- define "drover.controller" -}}
{{ tpl (.Files.Get "controller.yaml") . }}
{{- end }}

{{/* Takes a container's arguments, and prints "true" if they elect a leader by the default Lease. */}}
{{- define "drover.usesDefaultLease" -}}
{{- $flags := list -}}
{{- range . -}}
{{- if regexMatch "^--(namespace|watch-label-selector|leader-elect|leader-election-id|leader-election-namespace)(=|$)" . -}}
{{- $flags = append $flags . -}}
{{- end -}}
{{- end -}}
{{- if eq (join " " $flags) "--leader-elect=true" }}true{{ end -}}
{{- end }}

{{/* The label matchers of the release's series. */}}
{{- define "drover.series" -}}
job="{{ include "drover.name" . }}",namespace="{{ .Release.Namespace }}"
{{- end }}

{{/* The egress rules of a NetworkPolicy that let a pod reach the API server. */}}
{{- define "drover.apiServerEgress" -}}
- ports:
    {{- range .Values.networkPolicy.apiServerPorts | default (list 443 6443) }}
    - {protocol: TCP, port: {{ . }}}
    {{- end }}
  {{- with .Values.networkPolicy.apiServerTo }}
  to:
    {{- toYaml . | nindent 4 }}
  {{- end }}
# Some clusters give their pods a DNS name for the API server. OpenShift's DNS pods listen on 5353.
- ports:
    {{- range $port := list 53 5353 }}
    - {protocol: UDP, port: {{ $port }}}
    - {protocol: TCP, port: {{ $port }}}
    {{- end }}
{{- end }}
