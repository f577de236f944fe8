{{- with include "drover.ownPriorityClass" . }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ quote . }}
  labels:
    {{- include "drover.labels" $ | nindent 4 }}
description: Keeps {{ $.Chart.Name }} running on a full cluster. Pods that it has taken out of service wait for it.
value: {{ $.Values.priorityClass.value | default 1000000 | int }}
{{- end }}
{{- if and (.Values.flowSchema).enabled .Values.leaderElection }}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ include "drover.clusterName" . | quote }}
  labels:
    {{- include "drover.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration:
    name: leader-election
  # Kubernetes' own schema for the leader election of workloads has the same precedence.
  matchingPrecedence: 200
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: {{ include "drover.serviceAccount" . | quote }}
            namespace: {{ .Release.Namespace | quote }}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, update]
          namespaces: [{{ .Values.watchNamespace | default .Release.Namespace | quote }}]
{{- end }}
