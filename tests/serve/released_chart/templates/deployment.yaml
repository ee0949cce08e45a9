apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weightlift.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.kind }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- if .Values.gpus }}
  # A new pod may have to wait for an old one's GPUs.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "weightlift.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "weightlift.selector" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ int .Values.port | quote }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      automountServiceAccountToken: false
      # A Service named `vllm` would set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: weightlift
          image: {{ .Values.image | quote }}
          command:
            {{- include "weightlift.command" . | nindent 12 }}
          env:
            {{- $own := dict "HOME" "/cache/home" "WEIGHTLIFT_CACHE_DIR" "/cache/weightlift" }}
            {{- range $name, $value := mergeOverwrite $own .Values.env }}
            - name: {{ $name | quote }}
              value: {{ include "weightlift.text" $value }}
            {{- end }}
          {{- with .Values.secrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ . | quote }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ int .Values.port }}}
          {{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" (toString (int .Values.gpus)))) (dict) (gt (int .Values.gpus) 0) }}
          resources: {{ mergeOverwrite $gpus .Values.resources | toJson }}
          # Plain vLLM answers nothing until its model has loaded.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: {{ if .Values.vllm.source }}1800{{ else }}60{{ end }}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: {{ if .Values.vllm.source }}/health{{ else }}/ready{{ end }}, port: http}
            periodSeconds: 1
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if not .Values.vllm.source }}
            - {name: config, mountPath: /etc/weightlift, readOnly: true}
            {{- end }}
      volumes:
        - {{ merge (dict "name" "cache") (.Values.cache | default (dict "emptyDir" (dict))) | toJson }}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory | quote }}}}
        {{- if not .Values.vllm.source }}
        - {name: config, configMap: {name: {{ .Release.Name | quote }}}}
        {{- end }}
