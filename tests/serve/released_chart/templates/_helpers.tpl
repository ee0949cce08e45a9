{{- define "weightlift.selector" -}}
app.kubernetes.io/name: weightlift
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "weightlift.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "weightlift.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Kubernetes would expand $(NAME) in an argument or a value. */}}
{{- define "weightlift.text" -}}
{{- $whole := and (kindIs "float64" .) (eq (toString (floor .)) (toString .)) -}}
{{ ternary (toString (int64 .)) (toString .) $whole | replace "$" "$$" | toJson }}
{{- end }}

{{- define "weightlift.command" -}}
{{- if .Values.vllm.source -}}
- vllm
- serve
- {{ include "weightlift.text" .Values.vllm.source }}
- --load-format=weightlift
{{- if gt (int .Values.gpus) 1 }}
- --tensor-parallel-size={{ int .Values.gpus }}
{{- end }}
{{- range .Values.vllm.args }}
- {{ include "weightlift.text" . }}
{{- end }}
{{- else -}}
- weightlift
- serve
- --config=/etc/weightlift/weightlift.toml
{{- if .Values.jsonLogs }}
- --json
{{- end }}
{{- end }}
- {{ printf "--host=%s" .Values.host | quote }}
- --port={{ int .Values.port }}
{{- end }}
