version: 1
architectures:
  - Qwen3_5ForConditionalGeneration
  - Qwen3_5MoeForConditionalGeneration
  - Qwen3_5ForCausalLM
  - Qwen3_5MoeForCausalLM
mtp: {tokens: 1}
sources:
  other: github.com/vllm-project/recipes, Qwen3.5 and Qwen3.6

variants:
  - name: chandra-2
    when: {named: "*chandra-ocr-2*"}
    engine:
      max_model_len: 18000
      mm_processor_kwargs: {min_pixels: 3136, max_pixels: 6291456}
    mtp: null
    required: {temperature: 0, top_p: 0.1, max_tokens: 12384}
    repetition: {min_pattern_size: 64, max_pattern_size: 256, min_count: 8}
    ocr:
      format: chandra-2
      dpi: 192
      min_side: 1536
      max_pixels: 6291456
      retry:
        temperature: 0.2
        top_p: 0.95
        seed: 0
        # Allows more repeats, for a page that really has them, such as a blank ledger.
        repetition_detection: {min_pattern_size: 64, max_pattern_size: 256, min_count: 24}
      prompt: |-
        OCR this image to HTML, arranged as layout blocks.  Each layout block should be a div with the data-bbox attribute representing the bounding box of the block in x0 y0 x1 y1 format.  Bboxes are normalized 0-1000. The data-label attribute is the label for the block.

        Use the following labels:
        - Caption
        - Footnote
        - Equation-Block
        - List-Group
        - Page-Header
        - Page-Footer
        - Image
        - Section-Header
        - Table
        - Text
        - Complex-Block
        - Code-Block
        - Form
        - Table-Of-Contents
        - Figure
        - Chemical-Block
        - Diagram
        - Bibliography
        - Blank-Page

        Only use these tags ['math', 'br', 'i', 'b', 'u', 'del', 'sup', 'sub', 'table', 'tr', 'td', 'p', 'th', 'div', 'pre', 'h1', 'h2', 'h3', 'h4', 'h5', 'ul', 'ol', 'li', 'input', 'a', 'span', 'img', 'hr', 'tbody', 'small', 'caption', 'strong', 'thead', 'big', 'code', 'chem'], and these attributes ['class', 'colspan', 'rowspan', 'display', 'checked', 'type', 'border', 'value', 'style', 'href', 'alt', 'align', 'data-bbox', 'data-label'].

        Guidelines:
        * Inline math: Surround math with <math>...</math> tags. Math expressions should be rendered in KaTeX-compatible LaTeX. Use display for block math.
        * Tables: Use colspan and rowspan attributes to match table structure.
        * Formatting: Maintain consistent formatting with the image, including spacing, indentation, subscripts/superscripts, and special characters.
        * Images: Include a description of any images in the alt attribute of an <img> tag. Do not fill out the src property. Describe in detail inside the div tag. Also convert charts to high fidelity data, and convert diagrams to mermaid.
        * Forms: Mark checkboxes and radio buttons properly.
        * Text: join lines together properly into paragraphs using <p>...</p> tags.  Use <br> tags for line breaks within paragraphs, but only when absolutely necessary to maintain meaning.
        * Chemistry: Use <chem>...</chem> tags for chemical formulas with reactive SMILES.
        * Lists: Preserve indents and proper list markers.
        * Use the simplest possible HTML structure that accurately represents the content of the block.
        * Make sure the text is accurate and easy for a human to read and interpret.  Reading order should be correct and natural.
    sources:
      repetition: Galley's choice, not tuned on real pages
      ocr.prompt: github.com/datalab-to/chandra 0.2, OCR_LAYOUT_PROMPT in chandra/prompts.py
      other: github.com/datalab-to/chandra 0.2

  # 2B and smaller.
  - name: qwen3.5-small
    when: {template_has: [<function=], prompt_ends_with: </think>}
    thinking: {switches: [enable_thinking], default: false}

  - name: qwen3.6  # And 3.8.
    when: {template_has: [<function=], template_reads: [preserve_thinking]}
    thinking:
      switches: [enable_thinking]
      default: true
      enabled: {temperature: 1.0, top_p: 0.95, top_k: 20}
      disabled: {temperature: 0.7, top_p: 0.8, top_k: 20, presence_penalty: 1.5}
    mtp: {tokens: 3}
    sources:
      thinking: the model cards of Qwen3.6 and Qwen3.8

  - name: qwen3.5-chat
    when: {template_has: [<function=]}
    thinking:
      switches: [enable_thinking]
      default: true
      enabled: {temperature: 1.0, top_p: 0.95, top_k: 20, presence_penalty: 1.5}
      disabled: {temperature: 0.7, top_p: 0.8, top_k: 20, presence_penalty: 1.5}
      shipped: {temperature: 0.6, top_p: 0.95, top_k: 20}  # The cards' values for code.
    sources:
      thinking: the model cards of Qwen3.5, 4B and up
