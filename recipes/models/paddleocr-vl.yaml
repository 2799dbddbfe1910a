version: 1
architectures: [PaddleOCRVLForConditionalGeneration]
engine: {enable_prefix_caching: false, mm_processor_cache_gb: 0}
required: {temperature: 0, max_tokens: 8192}
repetition: {min_pattern_size: 64, max_pattern_size: 256, min_count: 8}
ocr:
  prompt: "OCR:"
  format: markdown
  retry:
    temperature: 0.3
    seed: 0
    # Allows more repeats, for a page that really has them, such as a blank ledger.
    repetition_detection: {min_pattern_size: 64, max_pattern_size: 256, min_count: 24}
sources:
  required.max_tokens: Galley's choice, twice what its makers allow for one region
  repetition: Galley's choice, not tuned on real pages
  ocr.retry: Galley's choice, not tuned on real pages
  other: github.com/vllm-project/recipes, PaddleOCR-VL
