version: 1
architectures: [DeepseekV32ForCausalLM]
engine: {tokenizer_mode: deepseek_v32, enable_flashinfer_autotune: false}
tool_parser: deepseek_v32
reasoning_parser: deepseek_v3
thinking: {switches: [thinking, enable_thinking], default: false}
defaults: {temperature: 1.0, top_p: 0.95}
mtp: {tokens: 3}
sources:
  defaults: the SGLang cookbook, DeepSeek-V3.2
  other: github.com/vllm-project/recipes, DeepSeek-V3.2

variants:
  # It ships V3.1's kind of template, but vLLM builds V3.2's prompt for it, so the parser stays.
  - name: deepseek-v3.2-exp
    when: {template_reads: [thinking]}
    defaults: null
