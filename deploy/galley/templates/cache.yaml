{{- if .Values.cache.size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "galley.metadata" . | nindent 2 }}
  annotations:
    {{- /* Weights can take hours to download again. */}}
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.cache.size }}}
{{- end }}
