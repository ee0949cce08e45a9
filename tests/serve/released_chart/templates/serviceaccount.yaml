apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "weightlift.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
