{{/* A pod template. Takes `root`, and `role`: "server" has the API, "worker" only engine workers. */}}
{{- define "galley.pod" -}}
{{- $root := .root }}
{{- $v := $root.Values }}
{{- $server := eq .role "server" -}}
metadata:
  labels:
    {{- include "galley.labels" $root | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
    {{- with $v.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    {{- /* These are read once, so a change must replace the pods. Keys are read again. */}}
    checksum/config: {{ list $v.recipe $v.files $v.models $v.hfToken.value | toJson | sha256sum | quote }}
    {{- with $v.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- /* A Service named galley would set GALLEY_PORT to a URL. */}}
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- /* After the drain, the engine needs a few seconds to stop. */}}
  terminationGracePeriodSeconds: {{ add $v.unrouteSeconds $v.drainSeconds 30 }}
  {{- with $v.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext: {{- toYaml $v.podSecurityContext | nindent 4 }}
  {{- range list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
  {{- if get $v . }}{{ pick $v . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  containers:
    - name: galley
      {{- $tag := printf "%s-%s" $root.Chart.AppVersion (ternary "gpu" "cpu" (gt (int $v.gpus) 0)) }}
      image: {{ printf "%s:%s" $v.image.repository ($v.image.tag | default $tag) | quote }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      command: [galley, serve]
      args: {{- include "galley.args" . | nindent 8 }}
      env: {{- include "galley.env" . | nindent 8 }}
      {{- $resources := deepCopy $v.resources }}
      {{- if $v.gpus }}
      {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $v.gpus)) }}
      {{- end }}
      resources: {{- toYaml $resources | nindent 8 }}
      securityContext: {{- toYaml $v.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- if $server }}
      ports:
        - {name: http, containerPort: {{ int $v.port }}}
      startupProbe:
        httpGet: {path: /health/ready, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ div (add $v.startupSeconds 4) 5 }}
      readinessProbe:
        httpGet: {path: /health/ready, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      livenessProbe:
        httpGet: {path: /health/live, port: http}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ int $v.unrouteSeconds | quote }}]
      {{- else }}
      lifecycle:
        preStop:
          exec:
            command: [python, -c, {{ $root.Files.Get "files/outlast_leader.py" | quote }}, {{ int $v.port | quote }}]
      {{- end }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        - {name: tmp, mountPath: /tmp}
        {{- if and $server (not $v.apiKeys.anonymous) }}
        - {name: keys, mountPath: /etc/galley/keys, readOnly: true}
        {{- end }}
        {{- if and $server (include "galley.storeClaim" $root) }}
        - {name: galley-store, mountPath: /var/lib/galley}
        {{- end }}
        {{- if or $v.recipe $v.files $v.models }}
        - {name: files, mountPath: /etc/galley/files, readOnly: true}
        {{- end }}
        {{- with $v.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: cache
      {{- with include "galley.claim" $root }}
      persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote $v.sharedMemory }}}
    - name: tmp
      emptyDir: {}
    {{- if and $server (not $v.apiKeys.anonymous) }}
    - name: keys
      secret:
        secretName: {{ $v.apiKeys.existingSecret | default (include "galley.name" $root) | quote }}
        items:
          - {key: {{ ternary "keys" $v.apiKeys.secretKey (empty $v.apiKeys.existingSecret) | quote }}, path: keys}
    {{- end }}
    {{- if and $server (include "galley.storeClaim" $root) }}
    - name: galley-store
      persistentVolumeClaim: {claimName: {{ include "galley.storeClaim" $root | quote }}}
    {{- end }}
    {{- if or $v.recipe $v.files $v.models }}
    - name: files
      configMap: {name: {{ include "galley.name" $root }}}
    {{- end }}
    {{- with $v.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}

{{- define "galley.args" -}}
{{- $v := .root.Values -}}
{{- if $v.models -}}
- --config
- /etc/galley/files/models.yaml
{{- else -}}
- {{ quote $v.model }}
{{- end }}
{{- if gt (int $v.nodes) 1 }}
- --nnodes={{ int $v.nodes }}
{{- if eq .role "server" }}
- --node-rank=0
{{- /* The leader binds this address, which takes a number, not a name. */}}
- --master-addr=$(POD_IP)
{{- else }}
- --node-rank=$(LWS_WORKER_INDEX)
- --master-addr=$(LWS_LEADER_ADDRESS)
- --headless
{{- end }}
{{- end }}
{{- $frontends := false }}
{{- range $v.args }}
{{- $word := include "galley.text" . }}
{{- /* A worker has no frontend, and refuses to be told how many to run. */}}
{{- if $frontends }}
{{- $frontends = false }}
{{- else if and (eq $.role "worker") (regexMatch "^(--api[-_]server[-_]count|-asc)(=|$)" $word) }}
{{- $frontends = not (contains "=" $word) }}
{{- else }}
- {{ toJson $word }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "galley.env" -}}
{{- $v := .root.Values }}
{{- $env := dict "GALLEY_LOG_FORMAT" $v.logFormat "GALLEY_SHUTDOWN_TIMEOUT" $v.drainSeconds "VLLM_HOST_IP" "$(POD_IP)" }}
{{- if eq .role "server" }}
{{- $env = merge $env (dict "GALLEY_HOST" $v.host "GALLEY_PORT" $v.port) }}
{{- $_ := set $env "GALLEY_DISABLE_ACCESS_LOG_FOR_ENDPOINTS" "/health/live,/health/ready,/metrics" }}
{{- $_ := set $env "GALLEY_ANONYMOUS" (ternary "allow" "refuse" $v.apiKeys.anonymous) }}
{{- if not $v.apiKeys.anonymous }}{{ $_ := set $env "GALLEY_API_KEY_FILE" "/etc/galley/keys/keys" }}{{ end }}
{{- $store := "none" }}
{{- if include "galley.storeClaim" .root }}{{ $store = "/var/lib/galley/store.db" }}{{ end }}
{{- with $v.store.existingSecret }}
{{- $store = dict "valueFrom" (dict "secretKeyRef" (dict "name" . "key" $v.store.secretKey)) }}
{{- end }}
{{- $env = merge $env (dict "GALLEY_STORE" $store "GALLEY_STORE_DAYS" $v.store.days) }}
{{- end }}
{{- if $v.recipe }}{{ $_ := set $env "GALLEY_RECIPE" "/etc/galley/files/recipe.yaml" }}{{ end }}
{{- $limits := list }}
{{- /* The last value of a limit counts. */}}
{{- if $v.store.size }}{{ $limits = list (printf "store_bytes=%s" (include "galley.storeBytes" .root)) }}{{ end }}
{{- range $name, $value := $v.limits }}
{{- $limits = append $limits (printf "%s=%s" $name (include "galley.text" $value)) }}
{{- end }}
{{- with $limits }}{{ $_ := set $env "GALLEY_LIMIT" (join "," .) }}{{ end }}
{{- if or $v.hfToken.value $v.hfToken.existingSecret }}
{{- $secret := dict "name" (include "galley.name" .root) "key" "token" }}
{{- with $v.hfToken.existingSecret }}{{ $secret = dict "name" . "key" $v.hfToken.secretKey }}{{ end }}
{{- $_ := set $env "HF_TOKEN" (dict "valueFrom" (dict "secretKeyRef" $secret)) }}
{{- end }}
{{- range $name, $value := $v.env }}{{ $_ := set $env $name $value }}{{ end }}
{{- if eq .role "worker" }}{{ $_ := unset $env "GALLEY_API_SERVER_COUNT" }}{{ end -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- range $name, $value := $env }}
- name: {{ quote $name }}
  {{- if kindIs "map" $value }}
  {{- toYaml $value | nindent 2 }}
  {{- else }}
  value: {{ include "galley.text" $value | toJson }}
  {{- end }}
{{- end }}
{{- end -}}
