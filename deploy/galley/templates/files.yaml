{{- if or .Values.recipe .Values.files }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "galley.metadata" . | nindent 2 }}
data:
  {{- with .Values.recipe }}
  recipe.yaml: {{ toJson . }}
  {{- end }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
{{- end }}
