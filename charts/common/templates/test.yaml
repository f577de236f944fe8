{{- if and (.Values.test).enabled .Values.rbac.create .Values.serviceAccount.create }}
{{- $name := printf "%s-check" (include "drover.name" .) }}
{{- /* With another name label, the pod is not selected as one of the controller's. */}}
{{- $selector := dict "app.kubernetes.io/name" "kubectl-drover" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (deepCopy $selector) (include "drover.labels" . | fromYaml) }}
{{- $rules := `
- {apiGroups: [apps], resources: [deployments], verbs: [list]}
- {apiGroups: [""], resources: [pods, events], verbs: [list]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
- {apiGroups: [authorization.k8s.io], resources: [localsubjectaccessreviews], verbs: [create]}
` | fromYamlArray }}
{{- $clusterRules := `
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list]}
- {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations], verbs: [list]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
` | fromYamlArray }}
{{- $roles := list (dict "suffix" ":check" "namespace" "" "rules" (concat $rules $clusterRules)) }}
{{- /* A release for one namespace has nothing outside namespaces, so its test skips the checks of the whole cluster. */}}
{{- with .Values.watchNamespace }}
{{- $roles = list }}
{{- range list . $.Release.Namespace | uniq }}{{ $roles = append $roles (dict "suffix" ":check" "namespace" . "rules" $rules) }}{{ end }}
{{- end }}
# The account and its roles are not hooks, because `helm test --logs` fails on a hook that is not a pod.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "drover.labels" . | nindent 4 }}
{{- include "drover.bindRoles" (list . $name $roles) }}
{{- if (.Values.networkPolicy).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "drover.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  policyTypes: [Egress]
  egress:
    {{- include "drover.apiServerEgress" . | nindent 4 }}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  serviceAccountName: {{ quote $name }}
  enableServiceLinks: false
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- with get $.Values $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: check
      image: {{ include "drover.image" (list . (.Values.test.repository | default "kubectl-drover") .Values.test.digest) | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: {{ list "check" (include "drover.controller" . | fromYaml).binary "--namespace" .Release.Namespace "--release" .Release.Name | toJson }}
      resources:
        {{- toYaml .Values.resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
{{- end }}
