# Every key of version 1. Operators keep such files, so this one is never edited.
version: 1
name: every-key
extends: generic
architectures: [DeepseekOCRForCausalLM]
sources:
  defaults.top_k: a test
  other: another test
engine:
  max_model_len: 4096
  --compilation-config: {mode: 0}
environment:
  VLLM_USE_DEEP_GEMM: 0
plugins: [deepseek_ocr, keypool]
tool_parser: deepseek_v3
reasoning_parser: deepseek_v3
template: raw
fallback_template: chatml
tool_template: deepseek_v3
template_kwargs:
  persona: café
engine_builds_prompt: false
defaults:
  temperature: 0.5
  top_p: 0.9
  top_k: 40
  min_p: 0.01
  repetition_penalty: 1.05
  presence_penalty: 0.1
  frequency_penalty: 0.2
  max_tokens: 1000
  stop: [END]
required:
  skip_special_tokens: false
thinking:
  switches: [thinking]
  default: true
  enabled: {temperature: 0.6}
  disabled: {top_p: 0.8}
reasoning_efforts: [none, high]
bounds:
  temperature: {min: 0.1, max: 1, clamp: true}
  top_p: {min: 0.5}
  top_k: {max: 100}
  min_p: {max: 0.5}
  repetition_penalty: {max: 2}
  presence_penalty: {min: 0}
  frequency_penalty: {min: 0}
  max_tokens: {max: 2000}
mtp: {tokens: 2}
blocker:
  ngram_size: 10
  window_size: 50
  multi_image_window_size: 100
  whitelist: [<td>]
repetition: {min_pattern_size: 2, max_pattern_size: 20, min_count: 5}
anchored_window: 128
ocr:
  prompt: Free OCR.
  format: markdown
  placeholder: "<image>\n"
  dpi: 200
  modes: [base, gundam]
  default_mode: gundam
  max_crops: 4
  max_crops_limit: 6
  max_images: 2
  multi_image_prompt: Read them all.
  multi_image_mode: base
  multi_image_max_tokens: 1500
  retry: {temperature: 0.3, seed: 0}
variants:
  - name: other
    when:
      config: {model_type: other}
      config_has: [moe_*]
      files: [params.json]
      template_has: [<think>]
      template_reads: [thinking]
      prompt_ends_with: <think>
    mtp: null
  - name: this
    when: {tokens: [</td>]}
    sources: {other: a variant}
    anchored_window: 256
