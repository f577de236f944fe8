{{- $controller := include "drover.controller" . | fromYaml }}
{{- $replicas := ternary (ternary 2 1 .Values.leaderElection) (int .Values.replicas) (kindIs "invalid" .Values.replicas) }}
{{- if and (gt $replicas 1) (not .Values.leaderElection) }}
{{- fail "more than one replica needs leaderElection" }}
{{- end }}

{{- $args := list }}
{{- $flags := dict "leader-elect" .Values.leaderElection "namespace" .Values.watchNamespace "watch-label-selector" .Values.watchLabelSelector "zap-log-level" .Values.log.level "zap-encoder" .Values.log.format }}
{{- range $flags := list $flags $controller.flags }}
{{- range $name, $value := $flags }}
{{- if toString $value }}{{ $args = append $args (printf "--%s=%v" $name $value) }}{{ end }}
{{- end }}
{{- end }}
{{- $args = concat $args (.Values.extraArgs | default list) }}

{{- /* Old and new pods may run together only if they compete for one Lease. A shard's Lease depends on its flags. */}}
{{- $hasOneLease := include "drover.usesDefaultLease" $args }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "drover.name" .) }}
{{- $hasOneLease = and $hasOneLease (include "drover.usesDefaultLease" (first .spec.template.spec.containers).args) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "drover.metadata" (list . (dict "drover.dev/controller" $controller.binary)) | nindent 2 }}
  annotations:
    # `kubectl drover check` asks the API server whether the controller has these.
    drover.dev/permissions: {{ include "drover.roles" . | quote }}
spec:
  replicas: {{ $replicas }}
  strategy:
    {{- if $hasOneLease }}
    # One pod always stays ready, so a wrong image leaves an old pod at work.
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 (gt $replicas 1) }}}
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "drover.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "drover.selector" . | fromYaml) .Values.podLabels (include "drover.labels" . | fromYaml) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "drover.serviceAccount" . | quote }}
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.priorityClassName | default (include "drover.ownPriorityClass" .) }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- $selector := dict "matchLabels" (include "drover.selector" $ | fromYaml) }}
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $selector) | toYaml | nindent 10 | trim }}
        {{- end }}
      {{- end }}
      {{- with .Values.extraVolumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: controller
          image: {{ include "drover.image" (list . .Values.image.repository .Values.image.digest) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- toYaml $args | nindent 12 }}
          {{- with .Values.extraVolumeMounts }}
          volumeMounts:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: probes, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
{{- if and (gt $replicas 1) .Values.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "drover.metadata" (list .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "drover.selector" . | nindent 6 }}
{{- end }}
