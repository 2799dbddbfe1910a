# The default model with no GPU, to try the chart on any cluster.
model: HuggingFaceTB/SmolLM2-135M-Instruct
args: [--max-model-len, 2048]
gpus: 0
resources:
  requests: {cpu: 2, memory: 6Gi}
  limits: {memory: 6Gi}
sharedMemory: 1Gi
env:
  # vLLM would pin a thread to each of the node's cores, whatever the pod's share.
  VLLM_CPU_OMP_THREADS_BIND: nobind
  OMP_NUM_THREADS: 2
# For stored responses, files and batches, if the cluster has a default storage class:
# store: {size: 10Gi}
apiKeys: {existingSecret: galley-keys}
