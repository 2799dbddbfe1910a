version: 1
architectures: [DeepseekV4ForCausalLM]
engine: {tokenizer_mode: deepseek_v4, kv_cache_dtype: fp8, block_size: 256}
tool_parser: deepseek_v4
reasoning_parser: deepseek_v4
thinking: {switches: [thinking, enable_thinking], default: true}
defaults: {temperature: 1.0, top_p: 1.0}
mtp: {tokens: 1}  # The value for Hopper; later cards take --mtp 2.
sources:
  thinking: vLLM 0.32, tokenizers/deepseek_v4.py
  other: github.com/vllm-project/recipes, DeepSeek-V4-Flash

variants:
  # Its drafter is not an MTP layer; --speculative-config turns that on.
  - name: deepseek-v4-dspark
    when: {config_has: ["dspark_*"]}
    mtp: null
