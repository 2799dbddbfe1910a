version: 1
architectures: [DeepseekV3ForCausalLM]
fallback_template: deepseek_v3
mtp: {tokens: 3}
sources:
  mtp: the published DeepSeek-R1-0528 run of the ATOM plugin for vLLM
  fallback_template: the format of DeepSeek-V3's own template
  other: github.com/vllm-project/recipes, DeepSeek-V3, DeepSeek-R1 and DeepSeek-V3.1

variants:
  - name: kimi-k2-thinking
    when: {config: {model_type: kimi_k2}, template_has: [<think>]}
    tool_parser: kimi_k2
    reasoning_parser: kimi_k2
    fallback_template: null
    mtp: null
    defaults: {temperature: 1.0}
    sources:
      defaults: huggingface.co/moonshotai/Kimi-K2-Thinking
      other: github.com/vllm-project/recipes, Kimi-K2-Thinking

  - name: kimi-k2
    when: {config: {model_type: kimi_k2}}
    tool_parser: kimi_k2
    fallback_template: null
    mtp: null
    defaults: {temperature: 0.6}
    sources:
      defaults: github.com/MoonshotAI/Kimi-K2
      other: github.com/vllm-project/recipes, Kimi-K2-Instruct

  # None of DeepSeek's own templates for this class lists the tools.
  - name: deepseek-v3.1
    when: {template_has: [<｜Assistant｜>], template_reads: [thinking]}
    engine: {enable_expert_parallel: true}
    tool_parser: deepseek_v31
    reasoning_parser: deepseek_v3
    fallback_template: deepseek_v31
    tool_template: deepseek_v31
    thinking: {switches: [thinking, enable_thinking], default: false}

  - name: deepseek-r1
    when: {template_has: [<｜Assistant｜>, </think>]}
    engine: {enable_expert_parallel: true}
    tool_parser: deepseek_v3
    reasoning_parser: deepseek_r1
    fallback_template: deepseek_r1
    tool_template: deepseek_r1
    defaults: {temperature: 0.6, top_p: 0.95}
    sources:
      defaults: github.com/deepseek-ai/DeepSeek-R1

  - name: deepseek-v3-chat
    when: {template_has: [<｜Assistant｜>]}
    engine: {enable_expert_parallel: true}
    tool_parser: deepseek_v3
    tool_template: deepseek_v3
    defaults: {temperature: 0.3}
    sources:
      defaults: huggingface.co/deepseek-ai/DeepSeek-V3-0324
