{{/* `autoscaling.http` with its defaults, or an empty map unless requests go through KEDA's interceptor. */}}
{{- define "weightlift.http" -}}
{{- if eq .Values.autoscaling.kind "keda-http" }}
{{- include "weightlift.merged" (list (include "weightlift.httpDefaults" . | fromYaml) .Values.autoscaling.http) }}
{{- else -}}
{}
{{- end }}
{{- end }}

{{- define "weightlift.httpDefaults" -}}
cooldownPeriod: 300
timeouts: {readiness: 30m, responseHeader: 30m}
namespace: keda
interceptorService: keda-add-ons-http-interceptor-proxy
interceptorPort: 8080
scalerService: keda-add-ons-http-external-scaler
scalerPort: 9090
{{- end }}

{{/* The Service that stands for the interceptor in the release's namespace. */}}
{{- define "weightlift.proxyName" -}}
{{ include "weightlift.fullname" . | trunc 57 | trimSuffix "-" }}-proxy
{{- end }}

{{- define "weightlift.clusterDomain" -}}
{{ .Values.clusterDomain | default "cluster.local" }}
{{- end }}

{{/* The paths of one of `ingress.hosts`, with their defaults. */}}
{{- define "weightlift.ingressPaths" -}}
{{- $paths := list }}
{{- range .paths | default (list (dict "path" "/v1")) }}
{{- $paths = append $paths (dict "path" .path "pathType" (.pathType | default "Prefix")) }}
{{- end }}
{{- toJson $paths }}
{{- end }}
