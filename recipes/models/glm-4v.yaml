version: 1
architectures: [Glm4vForConditionalGeneration, Glm4vMoeForConditionalGeneration]
defaults: {top_k: 1, repetition_penalty: 1.1}
sources:
  defaults: github.com/zai-org/GLM-V, inference/trans_infer_cli.py
  other: github.com/zai-org/GLM-V

variants:
  - name: glm-4.5v  # And 4.6V.
    when: {template_reads: [enable_thinking]}
    thinking: {switches: [enable_thinking], default: true}

  # Its template shows no thought.
  - name: glm-4.1v
    when: {tokens: [<think>, </think>]}
    reasoning_parser: deepseek_r1
    optional_thought: true
