# docs/guides/kubernetes.md has the steps, deploy/examples whole files.

# A Hugging Face id, a bucket's URL, or a folder in one of the pod's volumes.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# In its place, several that share the port and the GPUs. An item is a model, or an object with
# `model` and that model's flags, such as {model: NAME, max-model-len: 4096}.
models: []
# More flags for `galley serve`, a word an item. An object is passed as JSON.
args: []
# The text of a recipe file, which extends the built-in recipe: --set-file recipe=mine.yaml
recipe: ""
# Files to put beside it, such as a chat template, by name.
files: {}
# For --limit, such as {queue: 512, body_bytes: 128MiB}.
limits: {}
# More variables. A value is text, or an object with `valueFrom`.
env: {}
logFormat: json

image:
  # Where you pushed the image that the Dockerfile builds.
  repository: galley
  # By default VERSION-gpu, or VERSION-cpu where `gpus` is 0.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Give `keys`, or `existingSecret`, or set `anonymous`.
apiKeys:
  keys: []
  # A Secret that has one key a line under `secretKey`. A change needs no restart.
  existingSecret: ""
  secretKey: keys
  # Let anything that can reach the Service use the model.
  anonymous: false

# For gated and private models.
hfToken:
  value: ""
  existingSecret: ""
  secretKey: token

replicas: 1
# Pods in each replica. More than one needs the LeaderWorkerSet controller.
nodes: 1
# NVIDIA GPUs for each pod. 0 runs on the CPU.
gpus: 1
resources:
  requests: {cpu: 2, memory: 8Gi}
# The size of /dev/shm, through which the engine's processes talk. Its use counts as memory.
sharedMemory: 8Gi

# Weights and compiled kernels. With neither `size` nor `existingClaim`, they last as long as the pod.
cache:
  size: ""
  storageClass: ""
  existingClaim: ""
  # Of the claim, new or existing. ReadWriteOnce allows one pod, which an update stops first.
  accessMode: ReadWriteMany

# Stored responses, files and batches. Give `size`, `existingClaim` or `existingSecret`. With none of
# them nothing is kept, since a file in each pod would give each replica a store of its own.
store:
  # A ReadWriteOnce claim for SQLite, such as 20Gi. It allows one replica, which an update stops first.
  # The store fills 80 % of it, unless `limits` has store_bytes.
  size: ""
  storageClass: ""
  existingClaim: ""
  # A Secret that has a postgresql:// URL under `secretKey`, for any number of replicas.
  existingSecret: ""
  secretKey: url
  days: 30

# How long a pod may take to download, load and warm up before it is restarted.
startupSeconds: 3600
# How long a stopping pod still takes requests, while load balancers forget it.
unrouteSeconds: 10
# How long running requests then have to finish. The pod's grace period follows from these two.
drainSeconds: 120

# The default starts a new replica before it stops an old one, which takes spare GPUs.
rollout: {maxSurge: 1, maxUnavailable: 0}
disruptionBudget: {enabled: true, maxUnavailable: 1}

# The address and port in the pod. Use "::" in an IPv6 cluster.
host: 0.0.0.0
port: 8000
service: {type: ClusterIP, port: 8000, annotations: {}}

autoscaling:
  enabled: false
  # keda asks the Prometheus at `prometheusUrl`; hpa needs an adapter for custom metrics.
  kind: keda
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  # Targets for each replica. A queue adds replicas; running requests keep them once it is gone.
  waiting: 8
  running: 64
  scaleDownSeconds: 900

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  interval: 15s
  # The labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  dashboardLabels: {grafana_dashboard: "1"}

# Passed to the pod as they are.
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
serviceAccountName: ""
volumes: []
volumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
