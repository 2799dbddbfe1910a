{{- define "galley.scaling" -}}
{{- /* A new replica takes minutes to load. Adding more meanwhile would overshoot. */ -}}
scaleUp:
  stabilizationWindowSeconds: 60
  policies: [{type: Percent, value: 100, periodSeconds: 300}]
scaleDown:
  stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
  policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end -}}

{{- $scaling := .Values.autoscaling }}
{{- if and $scaling.enabled (eq $scaling.kind "keda") }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "galley.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "galley.workload" . | nindent 4 }}
    name: {{ include "galley.workloadName" . }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- include "galley.scaling" $scaling | nindent 8 }}
  triggers:
    {{- range list "waiting" "running" }}
    - type: prometheus
      name: {{ . }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $scaling.prometheusUrl }}
        query: {{ printf "sum(vllm:num_requests_%s{%s})" . (include "galley.series" $) | quote }}
        threshold: {{ get $scaling . | int | quote }}
        {{- /* No data is not an empty queue. */}}
        ignoreNullValues: "false"
    {{- end }}
{{- else if $scaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "galley.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "galley.workload" . | nindent 4 }}
    name: {{ include "galley.workloadName" . }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{- include "galley.scaling" $scaling | nindent 4 }}
  metrics:
    {{- range list "waiting" "running" }}
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_{{ . }}"}
        target: {type: AverageValue, averageValue: {{ get $scaling . | int | quote }}}
    {{- end }}
{{- end }}
