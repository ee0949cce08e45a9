{{- if (.Values.serviceMonitor).enabled }}
{{- $monitor := .Values.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "weightlift.metadata" (merge (dict "root" .) (pick $monitor "namespace" "labels" "annotations")) | nindent 2 }}
spec:
  namespaceSelector:
    matchNames: [{{ include "weightlift.namespace" . | quote }}]
  selector:
    matchLabels: {{ include "weightlift.selector" . }}
  endpoints:
    {{- /* Neither the manager nor vLLM asks for a key there. */}}
    - port: http
      path: /metrics
      {{- range $field, $value := omit $monitor "enabled" "namespace" "labels" "annotations" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
{{- end }}
