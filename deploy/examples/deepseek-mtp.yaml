# DeepSeek-R1 on one node of eight H200s. The recipe sets the parsers, the sampling and expert
# parallelism.
model: deepseek-ai/DeepSeek-R1-0528
# The recipe would turn MTP on by itself. With a number, a start without it is an error.
args: [--tensor-parallel-size, 8, --mtp, 3]
recipe: |
  bounds:
    max_tokens: {max: 32768, clamp: true}
gpus: 8
resources:
  requests: {cpu: 32, memory: 256Gi}
sharedMemory: 32Gi
cache: {size: 1Ti}
# The first start downloads about 700 GB.
startupSeconds: 14400
drainSeconds: 600
apiKeys: {existingSecret: galley-keys}

replicas: 2
# With no spare node, an update takes one replica away at a time.
rollout: {maxSurge: 0, maxUnavailable: 1}
monitoring: {serviceMonitor: true, alerts: true, dashboard: true}
