{{- range .Values.extraObjects }}
{{- range regexSplit "(?m)^---\\s*$" (tpl (ternary . (toYaml .) (kindIs "string" .)) $) -1 }}
{{- with $object := fromYaml . }}
{{- if not $object.kind }}
{{- fail (printf "an item of extraObjects is not a manifest: %v" ($object.Error | default "it has no kind")) }}
{{- end }}
{{- with $.Values.commonLabels }}
{{- $_ := merge $object (dict "metadata" (dict "labels" (deepCopy .))) }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
