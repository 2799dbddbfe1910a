version: 1
architectures: [Qwen2_5_VLForConditionalGeneration]

variants:
  - name: olmocr-2
    when: {named: "*olmocr-2*"}
    engine: {max_model_len: 16384, limit_mm_per_prompt: {video: 0}}
    required: {temperature: 0.1, max_tokens: 8000}
    repetition: {min_pattern_size: 64, max_pattern_size: 256, min_count: 8}
    ocr:
      format: olmocr
      dpi: 200
      longest_side: 1288
      retry:
        temperature: 0.5
        seed: 0
        # Allows more repeats, for a page that really has them, such as a blank ledger.
        repetition_detection: {min_pattern_size: 64, max_pattern_size: 256, min_count: 24}
      prompt_first: true
      prompt: |-
        Attached is one page of a document that you must process. Just return the plain text representation of this document as if you were reading it naturally. Convert equations to LateX and tables to HTML.
        If there are any figures or charts, label them with the following markdown syntax ![Alt text describing the contents of the figure](page_startx_starty_width_height.png)
        Return your output as markdown, with a front matter section on top specifying values for the primary_language, is_rotation_valid, rotation_correction, is_table, and is_diagram parameters.
    sources:
      repetition: Galley's choice, not tuned on real pages
      ocr.retry: Galley's choice of one among its makers' temperatures for further tries
      ocr.dpi: Galley's choice, so that a page is scaled down to its size
      ocr.prompt: github.com/allenai/olmocr, build_no_anchoring_v4_yaml_prompt in prompts.py
      other: github.com/allenai/olmocr, olmocr/pipeline.py
