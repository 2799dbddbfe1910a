version: 1
architectures: [Step3p7ForConditionalGeneration]
# Its template writes any word into the prompt. Its makers give no sampling values.
reasoning_efforts: [low, medium, high]
sources:
  other: github.com/stepfun-ai/Step-3.7-Flash
