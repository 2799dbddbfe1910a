{{- $monitoring := .Values.monitoring }}
{{- $name := include "galley.name" . }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "galley.metadata" . | nindent 2 }}
  {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "galley.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ $monitoring.interval }}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "galley.metadata" . | nindent 2 }}
  {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"galley\"" (include "galley.series" .) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
{{- $release := printf "%s/%s" .Release.Namespace $name }}
{{- $uid := printf "galley-%s" (sha256sum $release | trunc 12) }}
{{- $dashboard := .Files.Get "files/dashboard.json" | replace "job=\\\"galley\\\"" (include "galley.series" . | replace "\"" "\\\"") | mustFromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "galley.labels" . | nindent 4 }}
    {{- with $monitoring.dashboardLabels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  {{ $uid }}.json: {{ set (set $dashboard "uid" $uid) "title" (printf "Galley: %s" $release) | toRawJson | toJson }}
{{- end }}
