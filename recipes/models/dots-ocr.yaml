version: 1
architectures: [DotsOCRForCausalLM]
engine: {chat_template_content_format: string}
required: {temperature: 0.1, top_p: 1.0, max_tokens: 16384}
repetition: {min_pattern_size: 64, max_pattern_size: 256, min_count: 8}
ocr:
  # Without it, vLLM puts a line break between the image and the prompt.
  placeholder: <|img|><|imgpad|><|endofimg|>
  format: dots
  dpi: 200
  max_pixels: 11289600
  retry:
    temperature: 0.5
    seed: 0
    # Allows more repeats, for a page that really has them, such as a blank ledger.
    repetition_detection: {min_pattern_size: 64, max_pattern_size: 256, min_count: 24}
  prompt: |
    Please output the layout information from the PDF image, including each layout element's bbox, its category, and the corresponding text content within the bbox.

    1. Bbox format: [x1, y1, x2, y2]

    2. Layout Categories: The possible categories are ['Caption', 'Footnote', 'Formula', 'List-item', 'Page-footer', 'Page-header', 'Picture', 'Section-header', 'Table', 'Text', 'Title'].

    3. Text Extraction & Formatting Rules:
        - Picture: For the 'Picture' category, the text field should be omitted.
        - Formula: Format its text as LaTeX.
        - Table: Format its text as HTML.
        - All Others (Text, Title, etc.): Format their text as Markdown.

    4. Constraints:
        - The output text must be the original text from the image, with no translation.
        - All layout elements must be sorted according to human reading order.

    5. Final Output: The entire output must be a single JSON object.
sources:
  repetition: Galley's choice, not tuned on real pages
  ocr.retry: Galley's choice, not tuned on real pages
  ocr.prompt: github.com/rednote-hilab/dots.ocr, prompt_layout_all_en in dots_ocr/utils/prompts.py
  other: github.com/rednote-hilab/dots.ocr, its README, parser.py and inference.py
