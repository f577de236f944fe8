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
    - ports:
        {{- range .Values.networkPolicy.apiServerPorts | default (list 443 6443) }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
      {{- with .Values.networkPolicy.apiServerTo }}
      to:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    # Some clusters give their pods a DNS name for the API server. OpenShift's DNS pods listen on 5353.
    - ports:
        {{- range $port := list 53 5353 }}
        - {protocol: UDP, port: {{ $port }}}
        - {protocol: TCP, port: {{ $port }}}
        {{- end }}
    {{- with $controller.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
