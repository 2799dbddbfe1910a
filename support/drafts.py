"""Compares replies with look-up drafts on and off."""

from typing import NamedTuple

from support import shapes

# "!" to "~" in `shapes.byte_tokenizer`.
PRINTABLE = range(3, 97)


class Reply(NamedTuple):
    text: str
    ids: list[int]
    logprobs: list[float]
    gaps: list[float]  # between the two likeliest tokens
    accepted: int | None
    rejected: int | None


def write_typist(folder, vocab_size=4096):
    """A random model that writes only printable characters, so its text tokenises back."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    shapes.write("llama", folder, vocab_size=vocab_size, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype="float32")
    model.lm_head.weight.data[: PRINTABLE.start] = 0
    model.lm_head.weight.data[PRINTABLE.stop :] = 0
    model.save_pretrained(folder)
    return folder


def predict(text):
    return {"type": "content", "content": text}


def chat(server, content, length, prediction=None, **fields):
    """A `Reply` for each choice, all with the request's counts. Greedy, unless `fields` say not."""
    reply = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": content}],
        max_tokens=length,
        logprobs=True,
        top_logprobs=2,
        extra_body={"temperature": 0, "return_token_ids": True} | fields,
        **({} if prediction is None else {"prediction": predict(prediction)}),
    )
    details = reply.usage.completion_tokens_details
    counts = [
        getattr(details, f"{kind}_prediction_tokens", None) for kind in ("accepted", "rejected")
    ]
    return [
        Reply(
            choice.message.content,
            choice.token_ids,
            [each.logprob for each in choice.logprobs.content],
            [
                each.top_logprobs[0].logprob - each.top_logprobs[1].logprob
                for each in choice.logprobs.content
            ],
            *counts,
        )
        for choice in reply.choices
    ]


def parting(one, other):
    """Where two replies first differ, or None."""
    pairs = enumerate(zip([*one.ids, None], [*other.ids, None], strict=False))
    return next((at for at, (a, b) in pairs if a != b), None)


def count_near_ties(drafted, plain, tolerance):
    """Each pair must agree, with its logprobs, up to a place where two tokens nearly tie."""
    ties = 0
    for one, other in zip(drafted, plain, strict=True):
        at = parting(one, other)
        for a, b in zip(one.logprobs[:at], other.logprobs[:at], strict=True):
            assert abs(a - b) < tolerance
        if at is not None:
            assert abs(one.logprobs[at] - other.logprobs[at]) < tolerance, (
                at,
                one.text,
                other.text,
            )
            ties += 1
    return ties
