{{- with .Values.service }}
apiVersion: v1
kind: Service
metadata:
  {{- include "weightlift.metadata" (dict "root" $ "labels" .labels "annotations" .annotations) | nindent 2 }}
spec:
  {{- range $field, $value := omit . "port" "nodePort" "labels" "annotations" }}
  {{- if $value }}
  {{ $field }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  selector: {{ include "weightlift.selector" $ }}
  ports:
    - name: http
      port: {{ int .port }}
      targetPort: http
      {{- with .nodePort }}
      nodePort: {{ int . }}
      {{- end }}
{{- end }}
