{{- define "weightlift.container" -}}
name: weightlift
image: {{ .Values.image | quote }}
{{- with .Values.imagePullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
command:
  {{- include "weightlift.command" . | nindent 2 }}
env:
  {{- include "weightlift.env" . | trim | nindent 2 }}
{{- if or .Values.secrets .Values.extraEnvFrom }}
envFrom:
  {{- range .Values.secrets }}
  - secretRef: {name: {{ . | quote }}}
  {{- end }}
  {{- range .Values.extraEnvFrom }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
ports:
  - {name: http, containerPort: {{ int .Values.port }}}
{{- $gpus := dict "limits" (dict (.Values.gpuResource | default "nvidia.com/gpu") (toString (int .Values.gpus))) }}
resources: {{ include "weightlift.merged" (list (ternary $gpus (dict) (gt (int .Values.gpus) 0)) .Values.resources) }}
{{- range $probe, $own := include "weightlift.probes" . | fromYaml }}
{{ $probe }}: {{ include "weightlift.merged" (list $own (index $.Values $probe)) }}
{{- end }}
{{- with int (include "weightlift.shutdownDelay" .) }}
lifecycle:
  preStop:
    sleep: {seconds: {{ . }}}
{{- end }}
securityContext: {{ include "weightlift.securityContext" . }}
volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  {{- if not .Values.vllm.source }}
  - {name: config, mountPath: /etc/weightlift, readOnly: true}
  {{- end }}
  {{- if (.Values.sharedCache).volume }}
  - {name: shared-cache, mountPath: /shared-cache}
  {{- end }}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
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
{{- /* Without this, vLLM aborts the requests under way on SIGTERM. The last 10 s are for its workers to exit. */}}
{{- if not (regexMatch "\"--shutdown[-_]timeout[=\"]" (toJson .Values.vllm.args)) }}
- --shutdown-timeout={{ sub .Values.terminationGracePeriodSeconds (add (include "weightlift.shutdownDelay" .) 10) | max 1 }}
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

{{/* Each name appears once, since a server-side apply refuses a list that has one twice. */}}
{{- define "weightlift.env" -}}
{{- $own := dict "HOME" "/cache/home" "WEIGHTLIFT_CACHE_DIR" "/cache/weightlift" }}
{{- if .Values.vllm.source }}
{{- /* As long as the manager's. After vLLM's own 5 s, it would close connections that a proxy is about to use. */}}
{{- $_ := set $own "VLLM_HTTP_TIMEOUT_KEEP_ALIVE" "65" }}
{{- end }}
{{- with .Values.sharedCache }}
{{- if and .url .volume }}
{{- fail "set only one of sharedCache.url and sharedCache.volume" }}
{{- else if or .url .volume }}
{{- $_ := set $own "WEIGHTLIFT_SHARED_CACHE" (.url | default "/shared-cache") }}
{{- end }}
{{- end }}
{{- $variables := include "weightlift.merged" (list $own .Values.env) | fromJson }}
{{- range $name, $value := $variables }}
- name: {{ $name | quote }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value.valueFrom }}
  {{- else }}
  value: {{ include "weightlift.text" $value }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Plain vLLM answers nothing until its model has loaded. A busy server may take over a second, and is still well. */}}
{{- define "weightlift.probes" -}}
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
  timeoutSeconds: 5
{{- end }}

{{- define "weightlift.shutdownDelay" -}}
{{- $delay := ternary .Values.shutdownDelaySeconds 5 (hasKey .Values "shutdownDelaySeconds") | int }}
{{- if ge $delay (int .Values.terminationGracePeriodSeconds) }}
{{- fail (printf "shutdownDelaySeconds leaves no time for the requests under way; set terminationGracePeriodSeconds to %d" (add $delay 35)) }}
{{- end }}
{{- $delay }}
{{- end }}

{{- define "weightlift.securityContext" -}}
{{- $restricted := dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
{{- include "weightlift.merged" (list $restricted .Values.securityContext) }}
{{- end }}
