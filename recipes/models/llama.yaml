version: 1
architectures: [LlamaForCausalLM]

variants:
  - name: smollm2
    when: {template_has: [SmolLM]}
    defaults: {temperature: 0.2, top_p: 0.9}
    sources:
      other: the usage example at huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct
