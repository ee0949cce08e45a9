{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
{{- $metadata := dict "root" . "labels" $ingress.labels "annotations" $ingress.annotations }}
{{- $service := include "weightlift.fullname" . }}
{{- $port := .Values.service.port }}
{{- with include "weightlift.http" . | fromJson }}
{{- $port = .interceptorPort }}
{{- if .directIngress }}
{{- /* Releases of all namespaces meet in the add-on's. No namespace has a dot, so two of these names cannot be equal. */}}
{{- $_ := set $metadata "name" (printf "%s.%s" $service (include "weightlift.namespace" $)) }}
{{- $_ = set $metadata "namespace" .namespace }}
{{- $service = .interceptorService }}
{{- else }}
{{- $service = include "weightlift.proxyName" $ }}
{{- end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "weightlift.metadata" $metadata | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - http:
        paths:
          {{- range include "weightlift.ingressPaths" . | fromJsonArray }}
          - path: {{ toJson .path }}
            pathType: {{ .pathType }}
            backend:
              service: {name: {{ quote $service }}, port: {number: {{ int $port }}}}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
    {{- else }}
    {{- fail "the Ingress has no host; set ingress.hosts[0].host, such as to llm.example.com" }}
    {{- end }}
{{- end }}
