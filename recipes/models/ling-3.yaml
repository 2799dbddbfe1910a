version: 1
architectures: [BailingMoeV3ForCausalLM]
defaults: {temperature: 0.6, top_p: 0.95}
sources:
  other: github.com/inclusionAI/ling-cookbook, the example for Ling-3.0-flash on vLLM
