# Keys that version 1 gained later. Operators keep such files, so this one is only added to.
version: 1
variants:
  - name: reader
    when: {named: [other, "MOD*"]}
    ocr:
      prompt: ""
      prompt_first: true
      format: markdown
      longest_side: 1000
      min_side: 500
      max_pixels: 900000
      annotates: true
