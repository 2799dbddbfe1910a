# OCR, embeddings and chat on one port and one GPU, for questions about documents.
models:
  - ibm-granite/granite-docling-258M
  - sentence-transformers/all-MiniLM-L6-v2
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served-model-name: chat
resources:
  requests: {cpu: 6, memory: 16Gi}
apiKeys: {existingSecret: galley-keys}
