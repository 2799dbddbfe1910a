"""Several models on one port: a front that imports no vLLM, and a whole server for each model."""
