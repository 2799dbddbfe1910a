version: 1
architectures: [Qwen3OmniMoeForConditionalGeneration]
defaults: {temperature: 0.6, top_p: 0.95, top_k: 20}
sources:
  other: github.com/QwenLM/Qwen3-Omni, the examples for vLLM
