{{- $account := .Values.serviceAccount | default dict }}
{{- $annotations := include "weightlift.strings" (list .Values.serviceAccountAnnotations $account.annotations) | fromJson }}
{{- if dig "create" true $account }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "weightlift.metadata" (dict "root" . "name" $account.name "annotations" $annotations) | nindent 2 }}
{{- else if $annotations }}
{{- fail "the chart annotates only a service account that it creates; annotate yours with kubectl, or set serviceAccount.create" }}
{{- end }}
