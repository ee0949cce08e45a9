{{- with .Values.autoscaling }}
{{- $metrics := ternary (list "vllm:num_requests_running" "vllm:num_requests_waiting") (list "weightlift_requests_in_flight") (ne $.Values.vllm.source "") }}
{{- if eq .kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "weightlift.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name | quote }}}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "set autoscaling.prometheus to the address at which KEDA can query Prometheus" .prometheus | quote }}
        query: {{ printf "sum({__name__=~%q, namespace=%q, pod=~\"%s-[^-]+-[^-]+\"})" (join "|" $metrics) $.Release.Namespace $.Release.Name | toJson }}
        threshold: {{ int .target | quote }}
{{- else if eq .kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "weightlift.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name | quote }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    {{- range $metrics }}
    - type: Pods
      pods:
        metric: {name: {{ . | quote }}}
        target: {type: AverageValue, averageValue: {{ int $.Values.autoscaling.target | quote }}}
    {{- end }}
{{- end }}
{{- end }}
