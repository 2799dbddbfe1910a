version: 1
architectures: [Qwen3NextForCausalLM]
fallback_template: chatml
mtp: {tokens: 2}
sources:
  fallback_template: the format of Qwen's own templates
  other: github.com/vllm-project/recipes, Qwen3-Next

variants:
  - name: qwen3-next-coder
    when: {template_has: [<function=]}
    tool_parser: qwen3_coder
    sources:
      other: github.com/vllm-project/recipes, Qwen3-Coder, whose call format this template has

  - name: qwen3-next-thinking
    when: {template_has: [<tool_call>], prompt_ends_with: <think>}
    tool_parser: hermes
    reasoning_parser: deepseek_r1
    sources:
      reasoning_parser: its model card (the output has only the closing tag), as for Qwen3

  - name: qwen3-next-instruct
    when: {template_has: [<tool_call>]}
    tool_parser: hermes
