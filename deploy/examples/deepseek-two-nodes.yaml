# DeepSeek-R1 with MTP on two nodes of eight H100s each, as a LeaderWorkerSet: attention is split
# over each node's GPUs, and the experts over all sixteen.
model: deepseek-ai/DeepSeek-R1-0528
args: [--tensor-parallel-size, 8, --data-parallel-size, 2, --mtp, 3, --api-server-count, 2]
nodes: 2
gpus: 8
resources:
  requests: {cpu: 32, memory: 256Gi}
  # Add your RDMA device under `limits`, and IPC_LOCK under securityContext.capabilities.add.
sharedMemory: 32Gi
cache: {size: 1Ti}
startupSeconds: 14400
drainSeconds: 600
apiKeys: {existingSecret: galley-keys}

rollout: {maxSurge: 0, maxUnavailable: 1}
monitoring: {serviceMonitor: true, alerts: true, dashboard: true}
