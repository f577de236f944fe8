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
