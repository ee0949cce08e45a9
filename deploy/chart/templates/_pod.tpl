{{- define "weightlift.podMetadata" -}}
{{- $selector := include "weightlift.selector" . | fromJson }}
{{- range $label, $_ := $selector }}
{{- if or (hasKey ($.Values.podLabels | default dict) $label) (hasKey ($.Values.commonLabels | default dict) $label) }}
{{- fail (printf "the chart selects its pods by %s; take it out of podLabels and commonLabels" $label) }}
{{- end }}
{{- end }}
{{- $scrape := dict }}
{{- if not (.Values.serviceMonitor).enabled }}
{{- $scrape = dict "prometheus.io/scrape" "true" "prometheus.io/port" .Values.port }}
{{- end -}}
labels: {{ include "weightlift.strings" (list .Values.commonLabels .Values.podLabels $selector) }}
annotations: {{ include "weightlift.strings" (list $scrape .Values.commonAnnotations .Values.podAnnotations) }}
{{- end }}

{{- define "weightlift.podSpec" -}}
serviceAccountName: {{ include "weightlift.serviceAccountName" . | quote }}
automountServiceAccountToken: {{ (.Values.serviceAccount).automount | default false }}
# A Service named `vllm` would set VLLM_PORT, which vLLM reads.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
{{- $pullSecrets := list }}
{{- range concat (.Values.imagePullSecrets | default list) ((.Values.global).imagePullSecrets | default list) }}
{{- $pullSecrets = append $pullSecrets (ternary (dict "name" .) . (kindIs "string" .)) }}
{{- end }}
{{- with $pullSecrets }}
imagePullSecrets: {{ uniq . | toJson }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ include "weightlift.strings" (list .) }}
{{- end }}
{{- range $field, $value := pick .Values "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- with .Values.topologySpreadConstraints }}
{{- $ownPods := dict "labelSelector" (dict "matchLabels" (include "weightlift.selector" $ | fromJson)) "matchLabelKeys" (list "pod-template-hash") }}
topologySpreadConstraints:
  {{- range . }}
  - {{ include "weightlift.merged" (list (ternary (dict) $ownPods (hasKey . "labelSelector")) .) }}
  {{- end }}
{{- end }}
securityContext: {{ include "weightlift.merged" (list (include "weightlift.restrictedPod" . | fromYaml) .Values.podSecurityContext) }}
{{- with .Values.initContainers }}
initContainers:
  {{- include "weightlift.furtherContainers" (list $ .) | nindent 2 }}
{{- end }}
containers:
  - {{ include "weightlift.container" . | indent 4 | trim }}
  {{- include "weightlift.furtherContainers" (list . .Values.extraContainers) | nindent 2 }}
volumes:
  - {{ merge (dict "name" "cache") (.Values.cache | default (dict "emptyDir" (dict))) | toJson }}
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory | quote }}}}
  {{- if not .Values.vllm.source }}
  - {name: config, configMap: {name: {{ .Values.existingConfigMap | default (include "weightlift.fullname" .) | quote }}}}
  {{- end }}
  {{- with (.Values.sharedCache).volume }}
  - {{ merge (dict "name" "shared-cache") . | toJson }}
  {{- end }}
  {{- range .Values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "weightlift.restrictedPod" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
fsGroup: 10001
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes a list of the root and the user's containers. `restricted` asks each of them for a security context. */}}
{{- define "weightlift.furtherContainers" -}}
{{- $context := include "weightlift.securityContext" (first .) | fromJson }}
{{- range last . }}
- {{ ternary . (set (deepCopy .) "securityContext" $context) (hasKey . "securityContext") | toJson }}
{{- end }}
{{- end }}
