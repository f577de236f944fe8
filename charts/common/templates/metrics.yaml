{{- if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" (include "drover.name" .)) }}
{{- fail (printf "%q cannot name a Service; set fullnameOverride" (include "drover.name" .)) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "drover.metadata" (list .) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "drover.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "drover.metadata" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "drover.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
{{- if (.Values.podMonitor).enabled }}
{{- if .Values.serviceMonitor.enabled }}
{{- fail "enable only one of serviceMonitor and podMonitor, or each series is counted twice" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "drover.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "drover.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval | default "30s" }}
      # The alerts and the dashboard select the job that a ServiceMonitor would give.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "drover.name" . | quote }}}
{{- end }}
