{{- define "drover.sharedAlerts" -}}
{{- $name := include "drover.name" . }}
{{- $series := include "drover.series" . }}
- alert: DroverDown
  expr: absent({{ ternary "leader_election_master_status" "up" .Values.leaderElection }}{ {{- $series -}} } == 1)
  for: 5m
  labels: {severity: critical, job: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
  annotations:
    summary: No replica of {{ $name }} is working.
- alert: DroverPassesFailing
  expr: sum by (job, namespace, controller) (increase(controller_runtime_reconcile_errors_total{ {{- $series -}} }[5m])) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: A write of {{ $name }} keeps failing. The object's conditions and events say why.
- alert: DroverPanicked
  expr: sum by (job, namespace, controller) (increase(controller_runtime_reconcile_panics_total{ {{- $series -}} }[15m])) > 0
  labels: {severity: warning}
  annotations:
    summary: A reconcile of {{ $name }} has hit a bug. Its log names the object.
- alert: DroverBacklog
  expr: histogram_quantile(0.99, sum by (job, namespace, controller, le) (rate(workqueue_queue_duration_seconds_bucket{ {{- $series -}} }[5m]))) > 5
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Changes wait more than 5 s for {{ $name }}.
{{- end }}

{{- if .Values.alerts.enabled }}
{{- $controller := include "drover.controller" . | fromYaml }}
{{- $alerts := concat (include "drover.sharedAlerts" . | fromYamlArray) ($controller.alerts | default list) }}
{{- range $alerts }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" ($.Values.alerts.runbookUrl | default "docs/troubleshooting.md") (lower .alert)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "drover.metadata" (list . .Values.alerts.labels) | nindent 2 }}
spec:
  groups:
    - name: {{ include "drover.name" . | quote }}
      rules:
        {{- toYaml $alerts | nindent 8 }}
{{- end }}
