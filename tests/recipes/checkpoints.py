"""Checkpoint folders with no weights. Each template is a toy with the marks of the real one."""

import json

from galley.recipes import Checkpoint, resolve

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
HERMES = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}"
)


def write(folder, architecture, template=None, *, config=None, tokens=(), files=None):
    folder.mkdir(parents=True, exist_ok=True)
    added = {str(100 + n): {"content": text} for n, text in enumerate(tokens)}
    contents = {
        "config.json": {"architectures": [architecture], "vocab_size": 1000} | (config or {}),
        "tokenizer_config.json": {"chat_template": template, "added_tokens_decoder": added},
    }
    for name, data in (contents | (files or {})).items():
        (folder / name).write_text(data if isinstance(data, str) else json.dumps(data))
    return Checkpoint.open(folder)


def recipe(folder, family, own=None, *, generation=None, **flags):
    """The recipe in force for a family, under an operator's file with the text `own`."""
    described = FAMILIES[family]
    files = described.get("files", {}) | {"generation_config.json": generation or {}}
    model = folder / NAMED.get(family, "model")
    checkpoint = write(model, **described | {"files": files})
    if own is None:
        return resolve(checkpoint, **flags)
    (folder / "own.yaml").write_bytes(own.encode() if isinstance(own, str) else own)
    return resolve(checkpoint, str(folder / "own.yaml"), **flags)


def shown(recipe):
    return {row["key"]: row["value"] for row in recipe.describe()}


def _family(architecture, *marks, base=PLAIN, **more):
    return {"architecture": architecture, "template": base and base + "".join(marks), **more}


def _reads(name):
    return f"{{% if {name} %}}{{% endif %}}"


def _unprinted(text):
    return f"{{% if false %}}{text}{{% endif %}}"


_V3, _LLAMA, _QWEN3 = "DeepseekV3ForCausalLM", "LlamaForCausalLM", "Qwen3ForCausalLM"
_NEXT, _QWEN35 = "Qwen3NextForCausalLM", "Qwen3_5ForConditionalGeneration"
_GLM4, _GLM5, _IDEFICS = (
    "Glm4MoeForCausalLM",
    "GlmMoeDsaForCausalLM",
    "Idefics3ForConditionalGeneration",
)
_FLASH, _FLASH_TEXT = "Glm5NextForConditionalGeneration", "Glm5NextForCausalLM"
_MISTRAL, _MISTRAL3 = "MistralForCausalLM", "Mistral3ForConditionalGeneration"
_DEEPSEEK, _SWITCH = "<｜Assistant｜>", _reads("enable_thinking")
_GLM4V = "Glm4vForConditionalGeneration"
_KIMI = {"model_type": "kimi_k2"}
_MINISTRAL = {"text_config": {"model_type": "ministral3"}}
_NATIVE = {"params.json": {}, "consolidated-00001.safetensors": ""}
_CELLS = ("<td>", "</td>")

# Fine-tunes that only their names tell from their base models.
NAMED = {"olmocr-2": "olmOCR-2-7B-1025-FP8", "chandra": "chandra", "chandra-2": "chandra-ocr-2"}
FAMILIES = {
    "generic": _family("UnheardOfForCausalLM"),
    "deepseek-ocr": _family("DeepseekOCRForCausalLM", base=None, tokens=_CELLS),
    "deepseek-ocr-2": _family("DeepseekOCR2ForCausalLM", base=None, tokens=_CELLS),
    "unlimited-ocr": _family("UnlimitedOCRForCausalLM"),
    "deepseek-v3": _family(_V3, base=None),
    "deepseek-v3-chat": _family(_V3, _DEEPSEEK),
    "deepseek-r1": _family(_V3, _unprinted("</think>"), _DEEPSEEK),
    "deepseek-v3.1": _family(_V3, _reads("thinking"), _DEEPSEEK, "</think>"),
    "kimi-k2": _family(_V3, config=_KIMI),
    "kimi-k2-thinking": _family(_V3, _unprinted("<think>"), config=_KIMI),
    "deepseek-v3.2": _family("DeepseekV32ForCausalLM", base=None),
    "deepseek-v3.2-exp": _family("DeepseekV32ForCausalLM", _reads("thinking")),
    "deepseek-v4": _family("DeepseekV4ForCausalLM", base=None),
    "deepseek-v4-dspark": _family("DeepseekV4ForCausalLM", config={"dspark_block_size": 5}),
    "deepseek-v4.1": _family("DeepseekV41ForCausalLM", base=None),
    "deepseek-r1-distill-llama": _family(_LLAMA, _DEEPSEEK),
    "deepseek-r1-distill-qwen": _family("Qwen2ForCausalLM", _DEEPSEEK),
    "deepseek-r1-distill-qwen3": _family(_QWEN3, _DEEPSEEK),
    "deepseek-v4-vision": _family("DeepseekV4ForConditionalGeneration", base=None),
    "glm-4v": _family(_GLM4V),
    "glm-4.1v": _family(_GLM4V, tokens=["<think>", "</think>"]),
    "glm-4.5v": _family("Glm4vMoeForConditionalGeneration", _SWITCH),
    "granite": _family("GraniteForCausalLM"),
    "granite-3": _family("GraniteForCausalLM", "<|tool_call|>"),
    "kimi-k2.5": _family("KimiK25ForConditionalGeneration"),
    "kimi-k3": _family("KimiK3ForConditionalGeneration", base=None),
    "ling-3": _family("BailingMoeV3ForCausalLM"),
    "step-3.5": _family("Step3p5ForCausalLM"),
    "step-3.7": _family("Step3p7ForConditionalGeneration"),
    "qwen3-omni": _family("Qwen3OmniMoeForConditionalGeneration"),
    "lfm2": _family("Lfm2ForCausalLM"),
    "llama-4": _family("Llama4ForConditionalGeneration"),
    "mimo-v2-flash": _family("MiMoV2FlashForCausalLM"),
    "minicpm5": _family(_LLAMA, '<param name="', _SWITCH),
    "minimax-m3": _family("MiniMaxM3SparseForConditionalGeneration"),
    "nemotron-h": _family("NemotronHForCausalLM"),
    "nemotron-3": _family("NemotronHForCausalLM", _reads("truncate_history_thinking")),
    "qwq": _family("Qwen2ForCausalLM", "<think>\n", base=HERMES),
    "qwen3-vl": _family("Qwen3VLForConditionalGeneration"),
    "qwen3-vl-thinking": _family("Qwen3VLMoeForConditionalGeneration", "<think>\n"),
    "seed-oss": _family("SeedOssForCausalLM"),
    "gemma-3": _family("Gemma3ForCausalLM"),
    "gemma-4": _family("Gemma4ForConditionalGeneration"),
    "glm-4-moe": _family(_GLM4, base=None),
    "glm-4.5": _family(_GLM4, "/nothink", config={"max_position_embeddings": 131072}),
    "glm-4.6": _family(_GLM4, "/nothink", config={"max_position_embeddings": 202752}),
    "glm-4.7": _family("Glm4MoeLiteForCausalLM", _reads("clear_thinking")),
    "glm-5": _family(_GLM5),
    "glm-5-chat": _family(_GLM5, "<arg_key>", _SWITCH),
    "glm-5.2": _family(_GLM5, "<arg_key>", _SWITCH, config={"max_position_embeddings": 1048576}),
    "glm-5.3": _family(_GLM5, "<arg_key>Reasoning Effort:"),
    "glm-5.3-flash": _family(_FLASH),
    "glm-5.3-flash-chat": _family(_FLASH, "<arg_key>Reasoning Effort:"),
    "glm-5.3-flash-text": _family(_FLASH_TEXT),
    "glm-5.3-flash-text-chat": _family(_FLASH_TEXT, "<arg_key>Reasoning Effort:"),
    "glm-ocr": _family("GlmOcrForConditionalGeneration"),
    "lightonocr": _family("LightOnOCRForConditionalGeneration"),
    "dots-ocr": _family("DotsOCRForCausalLM"),
    "paddleocr-vl": _family("PaddleOCRVLForConditionalGeneration"),
    "qwen2.5-vl": _family("Qwen2_5_VLForConditionalGeneration"),
    "olmocr-2": _family("Qwen2_5_VLForConditionalGeneration"),
    "chandra": _family("Qwen3VLForConditionalGeneration"),
    "chandra-2": _family(_QWEN35, "<function=<think>\n\n</think>\n\n"),
    "gpt-oss": _family("GptOssForCausalLM"),
    "idefics3": _family(_IDEFICS),
    "smolvlm": _family(_IDEFICS, "<end_of_utterance>"),
    "granite-docling": _family(_IDEFICS, "<|start_of_role|>", tokens=["<doctag>"]),
    "llama": _family(_LLAMA, base=None),
    "llama-3": _family(_LLAMA, "<|start_header_id|>"),
    "llama-3.1": _family(_LLAMA, "<|start_header_id|>ipython"),
    "smollm2": _family(_LLAMA, "{# SmolLM #}"),
    "minimax-m2": _family("MiniMaxM2ForCausalLM"),
    "mistral": _family(_MISTRAL),
    "mistral-tools": _family(_MISTRAL, "[TOOL_CALLS]"),
    "mistral-native": _family(_MISTRAL, base=None, files=_NATIVE),
    "mistral-small-4": _family(_MISTRAL3, _reads("reasoning_effort"), files=_NATIVE),
    "ministral-3": _family(_MISTRAL3, config=_MINISTRAL, files=_NATIVE),
    "ministral-3-reasoning": _family(_MISTRAL3, "[THINK]", config=_MINISTRAL, files=_NATIVE),
    "mistral-large-3": _family(
        "MistralLarge3ForCausalLM", config={"moe": {}, "llama_4_scaling": {}}, files=_NATIVE
    ),
    "qwen2": _family("Qwen2ForCausalLM", base=None),
    "qwen2.5": _family("Qwen2ForCausalLM", base=HERMES),
    "qwen3": _family(_QWEN3, base=None),
    "qwen3-coder": _family("Qwen3MoeForCausalLM", "<tool_call><function="),
    "qwen3-hybrid": _family(_QWEN3, _SWITCH, base=HERMES),
    "qwen3-thinking": _family(_QWEN3, "<think>\n", base=HERMES),
    "qwen3-instruct": _family(_QWEN3, _unprinted("<think>"), "{# enable_thinking #}", base=HERMES),
    "qwen3-next": _family(_NEXT, base=None),
    "qwen3-next-coder": _family(_NEXT, "<tool_call><function="),
    "qwen3-next-thinking": _family(_NEXT, "<think>\n", base=HERMES),
    "qwen3-next-instruct": _family(_NEXT, base=HERMES),
    "qwen3.5": _family(_QWEN35, base=None),
    "qwen3.5-small": _family(_QWEN35, "<function=<think>\n\n</think>\n\n"),
    "qwen3.5-chat": _family(_QWEN35, "<function=<think>\n"),
    "qwen3.6": _family(_QWEN35, _reads("preserve_thinking"), "<function=<think>\n"),
}
