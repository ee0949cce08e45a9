{{- if (.Values.podDisruptionBudget).enabled }}
{{- $budget := .Values.podDisruptionBudget }}
{{- $bounds := dict }}
{{- range $field, $value := pick $budget "minAvailable" "maxUnavailable" }}
{{- if ne (toString $value) "" }}
{{- $_ := set $bounds $field $value }}
{{- end }}
{{- end }}
{{- if gt (len $bounds) 1 }}
{{- fail "set only one of podDisruptionBudget.minAvailable and podDisruptionBudget.maxUnavailable" }}
{{- end }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "weightlift.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- $bounds | default (dict "maxUnavailable" 1) | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: {{ $budget.unhealthyPodEvictionPolicy | default "AlwaysAllow" }}
  selector:
    matchLabels: {{ include "weightlift.selector" . }}
{{- end }}
