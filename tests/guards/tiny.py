"""A Llama so small that the frontend does most of the work. Its weights are random."""

import json

from tests import shapes

FLAGS = ("--load-format", "dummy", "--enforce-eager", "--dtype", "float32")
FLAGS += ("--max-model-len", "2048", "--max-num-seqs", "256", "--served-model-name", "tiny")
# Like Qwen, the model has more rows than its tokenizer has tokens.
PADDING_ID = 4150


def write(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    shapes.write("llama", folder, num_attention_heads=2, num_key_value_heads=1, **sizes)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 4160}))
    return folder
