version: 1
architectures: [GptOssForCausalLM]
# Harmony downloads its vocabulary; a host that is offline needs TIKTOKEN_ENCODINGS_BASE.
engine_builds_prompt: true
tool_parser: openai
reasoning_parser: openai_gptoss
reasoning_efforts: [low, medium, high]
defaults: {temperature: 1.0, top_p: 1.0}
sources:
  defaults: github.com/openai/gpt-oss
  other: github.com/vllm-project/recipes, gpt-oss
