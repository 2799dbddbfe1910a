"""What the parts of a step cost, estimated from the model's shape. Only their ratios matter."""

from typing import Any, NamedTuple


class Costs(NamedTuple):
    step: float
    request: float  # with its own token
    token: float  # of a draft
    # The extra work of a step with drafts, once and for each request.
    verifying_step: float = 0
    verifying_request: float = 0
    free_tokens: int = 0  # draft tokens that fit into the wait for the weights


# SmolLM2 on one core has a step of about 25 tokens, and 2 more with any draft. This errs on the
# side of short drafts.
CPU = Costs(step=12, request=1, token=1, verifying_step=1)

# What an H200 does in a microsecond. Slower cards lose about as much in both.
_OPERATIONS, _BYTES = 500e6, 3.5e6
# The host's microseconds, which bound a small model's step.
_HOST = Costs(step=3000, request=36, token=0, verifying_step=500, verifying_request=4)
# Longer contexts make a request dearer, and so drafts only more worthwhile.
_CONTEXT = 1024
# The sampler reads and writes a row of logits several times.
_BYTES_PER_LOGIT = 12


def on_gpu(config: Any) -> Costs:
    """In microseconds. For DeepSeek-OCR this gives 2.7 a token, where an H200 took 2.9."""
    model, cards = config.model_config, config.parallel_config.tensor_parallel_size
    text, width, vocabulary = model.hf_text_config, model.get_hidden_size(), model.get_vocab_size()
    layers = model.get_total_num_hidden_layers()
    cached = 2 * model.get_total_num_kv_heads() * model.get_head_size()

    def size(*names: str, default: int) -> int:
        values = (getattr(text, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value), default)

    mlp, experts, chosen = size("intermediate_size", default=4 * width), 1, 1
    if model.is_moe:
        mlp, experts = size("moe_intermediate_size", default=mlp), model.get_num_experts()
        chosen = size("num_experts_per_tok", default=experts) + size("n_shared_experts", default=0)

    def weights(mlps: int) -> float:
        return float(width * (layers * (2 * width + cached + 3 * mlp * mlps) + vocabulary) / cards)

    token = 2 * weights(chosen) / _OPERATIONS + _BYTES_PER_LOGIT * vocabulary / _BYTES
    reading = weights(experts) * (1 if model.quantization else 2) / _BYTES
    attention = 2 * layers * cached * _CONTEXT / cards / _BYTES
    # The host prepares a step while the card runs the one before, so the slower of them counts.
    step, request = max(_HOST.step, reading), max(_HOST.request, attention + token)
    return _HOST._replace(step=step, request=request, token=token, free_tokens=16)
