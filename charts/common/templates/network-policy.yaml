{{- if (.Values.networkPolicy).enabled }}
{{- $controller := include "drover.controller" . | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "drover.metadata" (list .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "drover.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # A node's probes are always allowed.
  ingress:
    - ports: [{protocol: TCP, port: metrics}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  egress:
    {{- include "drover.apiServerEgress" . | nindent 4 }}
    {{- with $controller.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
