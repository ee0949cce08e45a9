{{- if not .Values.vllm.source }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weightlift.metadata" . | nindent 2 }}
data:
  weightlift.toml: {{ toJson .Values.config }}
{{- end }}
