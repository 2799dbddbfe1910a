{{- /* Values that would install, and then fail or do something other than was asked. */ -}}
{{- $v := .Values }}
{{- if ne 1 (len (compact (list $v.apiKeys.keys $v.apiKeys.existingSecret $v.apiKeys.anonymous))) }}
{{- fail "Give exactly one of apiKeys.keys, apiKeys.existingSecret and apiKeys.anonymous=true." }}
{{- end }}
{{- if and $v.hfToken.value $v.hfToken.existingSecret }}
{{- fail "Give hfToken.value or hfToken.existingSecret, not both." }}
{{- end }}
{{- if and $v.cache.size $v.cache.existingClaim }}
{{- fail "Give cache.size for a new claim or cache.existingClaim, not both." }}
{{- end }}
{{- if lt 1 (len (compact (list $v.store.size $v.store.existingClaim $v.store.existingSecret))) }}
{{- fail "Give only one of store.size, store.existingClaim and store.existingSecret." }}
{{- end }}
{{- if hasKey $v.files "recipe.yaml" }}
{{- fail "Put the text of recipe.yaml in the value `recipe`, not under `files`." }}
{{- end }}
{{- if and $v.models (hasKey $v.files "models.yaml") }}
{{- fail "The value `models` is written to models.yaml. Give your file under `files` another name." }}
{{- end }}
{{- if and (gt (len $v.models) 1) (gt (int $v.nodes) 1) }}
{{- fail "Several models share one pod. Set nodes to 1, or give each model a release." }}
{{- end }}

{{- $replicas := ternary $v.autoscaling.maxReplicas $v.replicas $v.autoscaling.enabled }}
{{- if and (include "galley.claimFitsOnePod" .) (gt (mul $replicas $v.nodes) 1) }}
{{- fail "A ReadWriteOnce cache serves one pod. Use ReadWriteMany storage, or no claim." }}
{{- end }}
{{- if and (include "galley.storeClaim" .) (gt (int $replicas) 1) }}
{{- fail "A store on a claim serves one replica. For several, put a PostgreSQL URL in store.existingSecret." }}
{{- end }}
{{- if and $v.monitoring.alerts (not $v.monitoring.serviceMonitor) }}
{{- fail "monitoring.alerts reads the series that monitoring.serviceMonitor collects. Turn that on." }}
{{- end }}
{{- if $v.autoscaling.enabled }}
{{- if gt (int $v.autoscaling.minReplicas) (int $v.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." }}
{{- end }}
{{- if and (eq $v.autoscaling.kind "keda") (not (and $v.autoscaling.prometheusUrl $v.monitoring.serviceMonitor)) }}
{{- fail "KEDA reads the queue from Prometheus. Set autoscaling.prometheusUrl and monitoring.serviceMonitor=true." }}
{{- end }}
{{- end }}

{{- /* The probes, the Service and the grace period would not follow these flags. */ -}}
{{- $owned := dict "host" "`host`" "port" "`port`" "uds" "`port`" "shutdown-timeout" "`drainSeconds`"
    "api-key" "`apiKeys`" "api-key-file" "`apiKeys`" "log-format" "`logFormat`" "headless" "`nodes`"
    "nnodes" "`nodes`" "node-rank" "`nodes`" "master-addr" "`nodes`" "model" "`model`"
    "limit" "`limits`" "anonymous" "`apiKeys`" "ssl-certfile" "TLS at your ingress"
    "store" "`store`" "store-days" "`store.days`" }}
{{- if $v.recipe }}{{ $_ := set $owned "recipe" "`extends:` in the value `recipe`" }}{{ end }}
{{- if $v.models }}{{ $_ := set $owned "config" "the items of `models`" }}{{ end }}
{{- range $v.args }}
{{- $word := include "galley.text" . }}
{{- if regexMatch "^--?[a-z][\\w.-]* " $word }}
{{- fail (printf "args has %q as one item. Make the flag and its value two items." $word) }}
{{- end }}
{{- $flag := regexFind "^--[^=]+" $word | trimPrefix "--" | replace "_" "-" }}
{{- with get $owned $flag }}
{{- fail (printf "The chart does not take --%s in args. Use %s." $flag .) }}
{{- end }}
{{- end }}
{{- range $flag, $instead := $owned }}
{{- $name := printf "GALLEY_%s" ($flag | upper | replace "-" "_") }}
{{- if hasKey $v.env $name }}
{{- fail (printf "The chart does not take %s in env. Use %s." $name $instead) }}
{{- end }}
{{- end }}
