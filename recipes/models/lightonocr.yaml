version: 1
architectures: [LightOnOCRForConditionalGeneration]
engine: {enable_prefix_caching: false, mm_processor_cache_gb: 0}
required: {temperature: 0.2, top_p: 0.9}
repetition: {min_pattern_size: 64, max_pattern_size: 256, min_count: 8}
ocr:
  prompt: ""  # It was trained on the image alone.
  format: lighton
  dpi: 200
  longest_side: 1540
  retry:
    temperature: 0.5
    seed: 0
    # Allows more repeats, for a page that really has them, such as a blank ledger.
    repetition_detection: {min_pattern_size: 64, max_pattern_size: 256, min_count: 24}
sources:
  repetition: Galley's choice, not tuned on real pages
  ocr.retry: Galley's choice, not tuned on real pages
  ocr.dpi: Galley's choice, so that a page is scaled down to its size
  other: github.com/lightonai/LightOnOCR, its README, client.py and models.py
