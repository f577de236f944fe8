{{- define "drover.panels" -}}
{{- $series := include "drover.series" . -}}
- title: Reconciles
  unit: ops
  expr: sum by (controller, result) (rate(controller_runtime_reconcile_total{ {{- $series -}} }[5m]))
- title: Time of a reconcile, 99th percentile
  unit: s
  expr: histogram_quantile(0.99, sum by (controller, le) (rate(controller_runtime_reconcile_time_seconds_bucket{ {{- $series -}} }[5m])))
- title: Objects that wait for a reconcile
  unit: short
  expr: sum by (controller) (workqueue_depth{ {{- $series -}} })
- title: Wait for a reconcile, 99th percentile
  unit: s
  expr: histogram_quantile(0.99, sum by (controller, le) (rate(workqueue_queue_duration_seconds_bucket{ {{- $series -}} }[5m])))
- title: Requests to the API server
  unit: reqps
  expr: sum by (method, code) (rate(rest_client_requests_total{ {{- $series -}} }[5m]))
- title: Memory
  unit: bytes
  expr: max by (pod) (process_resident_memory_bytes{ {{- $series -}} })
- title: CPU
  unit: short
  expr: sum by (pod) (rate(process_cpu_seconds_total{ {{- $series -}} }[5m]))
{{- end }}

{{- if .Values.dashboard.enabled }}
{{- $controller := include "drover.controller" . | fromYaml }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $position, $panel := concat ($controller.panels | default list) (include "drover.panels" . | fromYamlArray) }}
{{- $place := dict "w" 12 "h" 8 "x" (mul 12 (mod $position 2)) "y" (mul 8 (div $position 2)) }}
{{- $target := dict "refId" "A" "expr" $panel.expr "legendFormat" "__auto" "datasource" $source }}
{{- $fields := dict "defaults" (dict "unit" $panel.unit "min" 0) }}
{{- $panels = append $panels (dict "id" (add1 $position) "type" "timeseries" "title" $panel.title "gridPos" $place "datasource" $source "targets" (list $target) "fieldConfig" $fields) }}
{{- end }}
{{- $name := include "drover.qualifiedName" . }}
{{- $variables := dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")) }}
{{- $dashboard := dict "title" (printf "Drover / %s" $name) "uid" (sha256sum $name | trunc 16) "tags" (list "drover") "schemaVersion" 39 "time" (dict "from" "now-3h" "to" "now") "templating" $variables "panels" $panels }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "drover.metadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  {{ replace ":" "-" $name }}.json: {{ toJson $dashboard | quote }}
{{- end }}
