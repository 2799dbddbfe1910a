"""Each model's real architecture, processor and recipe, over a scripted engine."""

import json

import pytest
import transformers

from support import stand_in
from support.ocr.pages import Page, pdf
from support.scripted import scripted

pytestmark = pytest.mark.full

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
TEXT = {"num_hidden_layers": 4, "max_position_embeddings": 32768, "vocab_size": 512}
DOTS_CODE = "from vllm.transformers_utils.configs.dotsocr import DotsOCRConfig"


def template(image):
    return (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else '"
        + image
        + "' }}{% endfor %}{% endif %}{% endfor %}[assistant]"
    )


def write(folder, architecture, image, tokens, config, pictures):
    """`config` takes the tokens' ids."""
    stand_in.write(folder, template(image), tokens=tokens)
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(list(tokens))
    fields = config(*ids) | {"architectures": [architecture], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / "preprocessor_config.json").write_text(json.dumps(pictures))
    return folder


def qwen(folder, architecture, model_type, patch):
    def config(start, image, end, video):
        ids = {"vision_start_token_id": start, "vision_end_token_id": end}
        ids |= {"image_token_id": image, "video_token_id": video}
        return ids | {"model_type": model_type, "text_config": TEXT}

    pictures = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch}
    pictures["size"] = {"shortest_edge": 3136, "longest_edge": 12_845_056}
    return write(folder, architecture, QWEN_IMAGE, QWEN_TOKENS, config, pictures)


def read(server, reply, image_token):
    """The page of a Letter PDF, its prompt with the image as one `*`, and that image's tokens."""
    server.say(reply, 50)
    (page := Page((612, 792))).write(40, 60, "Text", 18)
    file, first = {"file": pdf([page])}, len(server.core.requests)
    response = server.http.post("/v1/ocr", files=file, data={"include_blocks": "true"})
    assert response.status_code == 200, response.text
    prompt = server.tokenizer.decode(server.core.requests[first].prompt_token_ids)
    count = prompt.count(image_token)
    return response.json()["pages"][0], prompt.replace(image_token * count, "*"), count


def test_olmocr(tmp_path):
    model = qwen(tmp_path / "olmOCR-2-7B", "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", 14)
    reply = "---\nis_rotation_valid: True\n---\nText"
    with scripted(model) as server:
        page, prompt, tokens = read(server, reply, "<|image_pad|>")

    assert page["markdown"].startswith("Text")
    assert prompt.endswith("is_diagram parameters.<|vision_start|>*<|vision_end|>[assistant]")
    assert tokens == 46 * 36  # 1288 x 995 pixels.


def test_chandra_2(tmp_path):
    model = qwen(tmp_path / "chandra-ocr-2", "Qwen3_5ForConditionalGeneration", "qwen3_5", 16)
    reply = '<div data-bbox="0 0 500 500" data-label="Text"><p>Text</p></div>'
    with scripted(model) as server:
        page, prompt, tokens = read(server, reply, "<|image_pad|>")

    assert (page["blocks"][0]["content"], page["blocks"][0]["bottom_right_x"]) == ("Text", 816)
    assert prompt.startswith("[user]<|vision_start|>*<|vision_end|>OCR this image to HTML")
    assert tokens == 66 * 51  # 192 dpi.


def test_dots(tmp_path):
    def config(start, image, end, video):
        code = {"model_type": "dots_ocr", "auto_map": {"AutoConfig": "own.DotsOCRConfig"}}
        return TEXT | code | {"image_token_id": image, "video_token_id": video}

    tokens = ("<|img|>", "<|imgpad|>", "<|endofimg|>", "<|video_pad|>")
    pictures = {"image_processor_type": "Qwen2VLImageProcessor"}
    pictures["size"] = {"shortest_edge": 3136, "longest_edge": 11_289_600}
    model = write(tmp_path, "DotsOCRForCausalLM", "".join(tokens[:3]), tokens, config, pictures)
    (model / "own.py").write_text(DOTS_CODE)
    reply = '[{"bbox": [0, 0, 854, 1106], "category": "Text", "text": "Text"}]'
    with scripted(model, "--trust-remote-code") as server:
        page, prompt, count = read(server, reply, "<|imgpad|>")

    assert (page["blocks"][0]["content"], page["blocks"][0]["bottom_right_x"]) == ("Text", 850)
    assert prompt.startswith("[user]<|img|>*<|endofimg|>Please output the layout")
    assert count == (1708 // 28) * (2212 // 28)  # The size that the parser takes the boxes in.


def test_lightonocr(tmp_path):
    def config(image, *_):
        vision = {"model_type": "pixtral", "image_size": 1540, "patch_size": 14}
        fields = {"text_config": TEXT | {"model_type": "qwen3"}, "vision_config": vision}
        return fields | {"model_type": "mistral3", "image_token_id": image}

    pictures = {"image_processor_type": "PixtralImageProcessor", "patch_size": 14}
    pictures |= {"processor_class": "PixtralProcessor", "size": {"longest_edge": 1540}}
    tokens = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    model = write(tmp_path, "LightOnOCRForConditionalGeneration", "[IMG]", tokens, config, pictures)
    processor = {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2}
    (model / "processor_config.json").write_text(json.dumps(processor))
    with scripted(model) as server:
        page, prompt, count = read(server, "Text\n\n![image](image_1.png)", "[IMG]")

    assert page["blocks"][0]["content"] == "Text"
    assert (prompt, count) == ("[user]*[assistant]", 55 * 43)  # 1540 x 1190 pixels.
