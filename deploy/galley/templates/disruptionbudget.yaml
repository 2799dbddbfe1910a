{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "galley.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- /* Workers too: evicting one stops its whole replica. */}}
  selector:
    matchLabels: {{- include "galley.selector" . | nindent 6 }}
{{- end }}
