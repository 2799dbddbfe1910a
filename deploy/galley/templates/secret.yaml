{{- if or .Values.apiKeys.keys .Values.hfToken.value }}
apiVersion: v1
kind: Secret
metadata: {{- include "galley.metadata" . | nindent 2 }}
data:
  {{- with .Values.apiKeys.keys }}
  keys: {{ join "\n" . | b64enc | quote }}
  {{- end }}
  {{- with .Values.hfToken.value }}
  token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
