{{- with include "weightlift.http" . | fromJson }}
{{- if ne $.Values.service.type "ClusterIP" }}
{{- fail "requests to a NodePort or a LoadBalancer would bypass KEDA's interceptor; set service.type to ClusterIP, and use the Ingress" }}
{{- end }}
{{- $proxy := include "weightlift.proxyName" $ }}
{{- $domain := include "weightlift.clusterDomain" $ }}
apiVersion: v1
kind: Service
metadata:
  {{- include "weightlift.metadata" (dict "root" $ "name" $proxy "labels" (dict "app.kubernetes.io/component" "proxy")) | nindent 2 }}
spec:
  type: ExternalName
  externalName: {{ printf "%s.%s.svc.%s" .interceptorService .namespace $domain | quote }}
  ports:
    - {name: proxy, port: {{ int .interceptorPort }}}
---
apiVersion: http.keda.sh/v1beta1
kind: InterceptorRoute
metadata:
  {{- include "weightlift.metadata" (dict "root" $) | nindent 2 }}
spec:
  target: {service: {{ include "weightlift.fullname" $ | quote }}, port: {{ int $.Values.service.port }}}
  scalingMetric:
    concurrency: {targetValue: {{ int $.Values.autoscaling.target }}}
  timeouts: {{ toJson .timeouts }}
  rules:
    {{- /* All namespaces share the interceptor's table, so the bare name could take another release's requests. */}}
    {{- $host := printf "%s.%s" $proxy (include "weightlift.namespace" $) }}
    - hosts: {{ concat (list $host (printf "%s.svc" $host) (printf "%s.svc.%s" $host $domain)) (.hosts | default list) | uniq | toJson }}
    {{- if ($.Values.ingress).enabled }}
    {{- range $.Values.ingress.hosts }}
    - hosts: [{{ required "KEDA's interceptor tells releases apart by host; give each of ingress.hosts a `host`" .host | quote }}]
      {{- /* The interceptor knows only prefixes, so a controller's own pattern takes the whole host. */}}
      paths:
        {{- range include "weightlift.ingressPaths" . | fromJsonArray }}
        - value: {{ ternary "/" .path (eq .pathType "ImplementationSpecific") | toJson }}
        {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
