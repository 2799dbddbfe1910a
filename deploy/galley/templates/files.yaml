{{- if or .Values.recipe .Values.files .Values.models }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "galley.metadata" . | nindent 2 }}
data:
  {{- with .Values.recipe }}
  recipe.yaml: {{ toJson . }}
  {{- end }}
  {{- with .Values.models }}
  models.yaml: {{ dict "models" . | toJson | toJson }}
  {{- end }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
{{- end }}
