apiVersion: v1
kind: Service
metadata:
  {{- include "weightlift.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type | quote }}
  selector:
    {{- include "weightlift.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
