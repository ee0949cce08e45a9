apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weightlift.metadata" (dict "root" . "annotations" .Values.deploymentAnnotations) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.kind }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- if eq ((.Values.strategy).type | default "") "Recreate" }}
  strategy: {type: Recreate}
  {{- else }}
  {{- /* A new pod may have to wait for an old one's GPUs. It gets them only if another pod is sure to go on serving. */}}
  {{- $canSpareOne := and (gt (int .Values.gpus) 0) (not .Values.autoscaling.kind) (gt (int .Values.replicas) 1) }}
  {{- $rolling := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" 1 "maxUnavailable" (ternary 1 0 $canSpareOne)) }}
  strategy: {{ include "weightlift.merged" (list $rolling .Values.strategy) }}
  {{- end }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  progressDeadlineSeconds: {{ .Values.progressDeadlineSeconds | default 2400 | int }}
  selector:
    matchLabels: {{ include "weightlift.selector" . }}
  template:
    metadata:
      {{- include "weightlift.podMetadata" . | nindent 6 }}
    spec:
      {{- include "weightlift.merged" (list (include "weightlift.podSpec" . | fromYaml) .Values.extraPodSpec) | fromJson | toYaml | nindent 6 }}
