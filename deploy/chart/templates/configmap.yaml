{{- if not (or .Values.vllm.source .Values.existingConfigMap) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weightlift.metadata" (dict "root" .) | nindent 2 }}
data:
  weightlift.toml: {{ toJson .Values.config }}
{{- end }}
