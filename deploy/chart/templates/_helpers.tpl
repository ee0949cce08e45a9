{{/*
`helm upgrade --reuse-values` renders these templates with the values.yaml of the chart that was installed. So a value
that an earlier chart lacks may be missing, and each template gives its default again.
*/}}

{{- define "weightlift.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* A subchart leaves the release's own name to its parent, and differs from its other aliases. */}}
{{- define "weightlift.fullname" -}}
{{- $name := printf "%s-%s" .Release.Name (include "weightlift.name" .) }}
{{- if and .Chart.IsRoot (contains (.Values.nameOverride | default "") .Release.Name) }}
{{- $name = .Release.Name }}
{{- end }}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "weightlift.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "weightlift.serviceAccountName" -}}
{{- $account := .Values.serviceAccount | default dict }}
{{- $account.name | default (ternary (include "weightlift.fullname" .) "default" (dig "create" true $account)) }}
{{- end }}

{{/* Kubernetes lets no upgrade change a Deployment's selector. */}}
{{- define "weightlift.selector" -}}
{{ dict "app.kubernetes.io/name" (include "weightlift.name" .) "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- end }}

{{/* A scalar as text. Helm reads each number of a file as a float, and would write 1000000 as 1e+06. */}}
{{- define "weightlift.string" -}}
{{- $whole := and (kindIs "float64" .) (eq (toString (floor .)) (toString .)) -}}
{{ ternary (toString (int64 .)) (toString .) $whole }}
{{- end }}

{{/* Kubernetes would expand $(NAME) in an argument or a value. */}}
{{- define "weightlift.text" -}}
{{ include "weightlift.string" . | replace "$" "$$" | toJson }}
{{- end }}

{{/* Joins a list of maps into labels or annotations, which must be text. A later map wins, and its null removes. */}}
{{- define "weightlift.strings" -}}
{{- $joined := dict }}
{{- range . }}
{{- range $key, $value := . }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $joined $key }}
{{- else }}
{{- $_ := set $joined $key (include "weightlift.string" $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $joined }}
{{- end }}

{{/* Takes a list of the chart's map and the user's, and merges the second over the first. A null removes a field. */}}
{{- define "weightlift.merged" -}}
{{- $merged := deepCopy (first .) }}
{{- range $key, $value := last . }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $merged $key }}
{{- else if and (kindIs "map" $value) (kindIs "map" (get $merged $key)) }}
{{- $_ := set $merged $key (include "weightlift.merged" (list (get $merged $key) $value) | fromJson) }}
{{- else }}
{{- $_ := set $merged $key $value }}
{{- end }}
{{- end }}
{{- toJson $merged }}
{{- end }}

{{/* Takes `root`, and any of the object's own `name`, `namespace`, `labels` and `annotations`. */}}
{{- define "weightlift.metadata" -}}
{{- $chart := .root.Chart }}
{{- $standard := dict "app.kubernetes.io/version" $chart.AppVersion "helm.sh/chart" (printf "%s-%s" $chart.Name $chart.Version | replace "+" "_" | trunc 63 | trimAll "-._") }}
{{- $fixed := set (include "weightlift.selector" .root | fromJson) "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ .name | default (include "weightlift.fullname" .root) | quote }}
namespace: {{ .namespace | default (include "weightlift.namespace" .root) | quote }}
labels: {{ include "weightlift.strings" (list $standard .root.Values.commonLabels .labels $fixed) }}
{{- with include "weightlift.strings" (list .root.Values.commonAnnotations .annotations) | fromJson }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}
