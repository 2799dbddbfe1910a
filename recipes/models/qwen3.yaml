version: 1
architectures: [Qwen3ForCausalLM, Qwen3MoeForCausalLM]
fallback_template: chatml
sources:
  fallback_template: the format of Qwen's own templates
  other: github.com/QwenLM/Qwen3, its README and quickstart

variants:
  - name: qwen3-coder
    when: {template_has: [<function=]}
    tool_parser: qwen3_coder
    sources:
      other: github.com/vllm-project/recipes, Qwen3-Coder

  - name: qwen3-hybrid
    when: {template_reads: [enable_thinking]}
    tool_parser: hermes
    reasoning_parser: qwen3
    thinking:
      switches: [enable_thinking]
      default: true
      enabled: {temperature: 0.6, top_p: 0.95, top_k: 20, min_p: 0}
      disabled: {temperature: 0.7, top_p: 0.8, top_k: 20, min_p: 0}

  - name: qwen3-thinking
    when: {template_has: ["<|im_start|>"], prompt_ends_with: <think>}
    tool_parser: hermes
    reasoning_parser: deepseek_r1
    defaults: {temperature: 0.6, top_p: 0.95, top_k: 20, min_p: 0}

  # No reasoning parser: it would take the whole answer for a thought.
  - name: qwen3-instruct
    when: {template_has: ["<|im_start|>", <tool_call>]}
    tool_parser: hermes
    defaults: {temperature: 0.7, top_p: 0.8, top_k: 20, min_p: 0}
