{{- with .Values.autoscaling }}
{{- $name := include "weightlift.fullname" $ }}
{{- $metrics := ternary (list "vllm:num_requests_running" "vllm:num_requests_waiting") (list "weightlift_requests_in_flight") (ne $.Values.vllm.source "") }}
{{- if and .kind (gt (int .minReplicas) (int .maxReplicas)) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas; raise the second" }}
{{- end }}
{{- if and (has .kind (list "keda" "hpa")) (eq (int .minReplicas) 0) }}
{{- fail "with no pod, there is no metric to scale by; set autoscaling.kind to keda-http, or autoscaling.minReplicas to 1" }}
{{- end }}
{{- if has .kind (list "keda" "keda-http") }}
{{- $http := include "weightlift.http" $ | fromJson }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "weightlift.metadata" (dict "root" $) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ quote $name }}}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  {{- if eq (int .minReplicas) 0 }}
  cooldownPeriod: {{ int $http.cooldownPeriod }}
  {{- /* Otherwise KEDA stops the first pod at once, and an install would show nothing of whether pods can start. */}}
  initialCooldownPeriod: {{ int $http.cooldownPeriod }}
  {{- end }}
  {{- $autoscaler := dict }}
  {{- with .behavior }}
  {{- $_ := set $autoscaler "behavior" . }}
  {{- end }}
  {{- /* KEDA refuses a name of over 63 characters for its autoscaler, and by default puts `keda-hpa-` before ours. */}}
  {{- if gt (len $name) 54 }}
  {{- $_ := set $autoscaler "name" $name }}
  {{- end }}
  {{- with $autoscaler }}
  advanced:
    horizontalPodAutoscalerConfig: {{ toJson . }}
  {{- end }}
  triggers:
    {{- if $http }}
    - type: external-push
      metadata:
        scalerAddress: {{ printf "%s.%s:%d" $http.scalerService $http.namespace (int $http.scalerPort) | quote }}
        interceptorRoute: {{ quote $name }}
    {{- else }}
    {{- /* A pod is named NAME-HASH-SUFFIX, but all before its suffix is cut to 58 characters. */}}
    {{- $pods := ternary (printf "%s.+" (printf "%s-" $name | trunc 58)) (printf "%s-[^-]+-[^-]+" $name) (gt (len $name) 46) }}
    - type: prometheus
      metadata:
        serverAddress: {{ required "set autoscaling.prometheus to the address at which KEDA can query Prometheus" .prometheus | quote }}
        query: {{ printf "sum({__name__=~%q, namespace=%q, pod=~%q})" (join "|" $metrics) (include "weightlift.namespace" $) $pods | toJson }}
        threshold: {{ int .target | quote }}
    {{- end }}
{{- else if eq .kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "weightlift.metadata" (dict "root" $) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ quote $name }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  {{- with .behavior }}
  behavior: {{ toJson . }}
  {{- end }}
  metrics:
    {{- range $metrics }}
    - type: Pods
      pods:
        metric: {name: {{ . | quote }}}
        target: {type: AverageValue, averageValue: {{ int $.Values.autoscaling.target | quote }}}
    {{- end }}
{{- end }}
{{- end }}
