version: 1
architectures: [MiniMaxM2ForCausalLM]
tool_parser: minimax_m2
reasoning_parser: minimax_m2
defaults: {temperature: 1.0, top_p: 0.95, top_k: 40}
sources:
  defaults: github.com/MiniMax-AI/MiniMax-M2
  other: github.com/vllm-project/recipes, MiniMax-M2
