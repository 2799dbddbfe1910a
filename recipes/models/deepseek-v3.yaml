version: 1
architectures: [DeepseekV3ForCausalLM]
mtp: {tokens: 3}
sources:
  other: github.com/vllm-project/recipes, DeepSeek-R1
