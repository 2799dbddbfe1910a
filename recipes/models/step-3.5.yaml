version: 1
architectures: [Step3p5ForCausalLM]
defaults: {temperature: 0.6, top_p: 0.95}  # For chat. Its makers give agents a temperature of 1.
sources:
  other: github.com/stepfun-ai/Step-3.5-Flash
