version: 1
architectures: [Gemma3ForCausalLM, Gemma3ForConditionalGeneration]
defaults: {temperature: 1.0, top_p: 0.95, top_k: 64}
sources:
  other: the Gemma team, as quoted on lmstudio.ai
