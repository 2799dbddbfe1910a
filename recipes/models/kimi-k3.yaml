version: 1
architectures: [KimiK3ForConditionalGeneration]
engine: {tokenizer_mode: kimi_k3}
tool_parser: kimi_k3
reasoning_parser: kimi_k3
thinking: {switches: [thinking], default: true}
reasoning_efforts: [low, high, max]
sources:
  thinking: vLLM's renderer for it
  reasoning_efforts: vLLM's renderer for it
  other: github.com/vllm-project/recipes, Kimi-K3
