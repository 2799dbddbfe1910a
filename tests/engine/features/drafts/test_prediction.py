"""`prediction` from the request's body to the engine core, and its counts on the way back."""

from unittest import mock

import pytest
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from galley.server.engine.features.drafts import monitor, references
from support.drafts import predict
from support.scripted import scripted

IGNORED = "x-galley-ignored"
BODY = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def server(model):
    with scripted(model, "--drafts", "on", "--unknown-fields", "refuse") as server:
        yield server


def post(server, **fields):
    return server.http.post("/v1/chat/completions", json=BODY | fields).raise_for_status()


def received(server):
    return server.tokenizer.decode(references.receive(server.params).tokens.tolist())


def test_a_string_or_parts_reach_the_drafter_and_not_the_prompt(server):
    parts = [{"type": "text", "text": "one <td>"}, {"type": "text", "text": "two"}]
    for content in ("one <td>two", parts):
        assert IGNORED not in post(server, prediction=predict(content)).headers
        assert received(server) == "one <td>two"
        assert "two" not in server.prompt
    assert len(references.read(server.params).tokens) == len("one ") + 1 + len("two")
    assert "array" not in repr(server.params)
    post(server)
    assert received(server) == ""


def test_a_long_one_is_cut_to_the_context(server):
    post(server, prediction=predict("x" * 1_000_000))
    assert received(server) == "x" * server.backend.facts.max_model_len


def test_a_lone_surrogate_of_a_pdf_is_replaced(server):
    encoded = references.encode("a\ud800", server.tokenizer, server.backend.engine.model_config)
    assert len(encoded) == 2 * 4


@pytest.mark.parametrize(
    "given",
    ["text", {"type": "file", "content": "a"}, predict(""), predict([{"text": 1}]), predict(7)],
)
def test_one_that_cannot_be_used_is_reported_as_ignored(server, given):
    assert post(server, prediction=given).headers[IGNORED] == "prediction"
    assert received(server) == ""


def test_with_drafts_off_it_is_reported_as_ignored(model):
    with scripted(model) as plain:
        assert post(plain, prediction=predict("a")).headers[IGNORED] == "prediction"
        assert not plain.params.extra_args


def test_a_client_cannot_write_a_reference_by_its_key():
    forged = mock.Mock(extra_args={"galley_reference": ["AAAA", True]})
    assert references.receive(forged) is references.NO_REFERENCE


@pytest.mark.parametrize("stream", [False, True])
def test_usage_and_metrics_have_the_counts(server, stream):
    async def play(request):
        counts = RequestSpecDecodeMetrics.new(15)
        counts.observe(num_draft_tokens=7, num_accepted=4)
        last = EngineCoreOutput(request.request_id, [70] * 5, finish_reason=FinishReason.LENGTH)
        last.spec_decode_metrics = counts
        outputs = [last, monitor.message([(7, 4), (2, 1)])]
        server.core._outputs.put_nowait(EngineCoreOutputs(outputs=outputs))

    before = server.metric("galley_accepted_tokens_total", source="context")
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with mock.patch.object(server.core, "_play", play):
        reply = server.client.chat.completions.create(
            model=server.model, prediction=predict("a"), **BODY, **options
        )
        details = (list(reply)[-1] if stream else reply).usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (4, 3)
    assert server.metric("galley_accepted_tokens_total", source="context") > before


@pytest.mark.parametrize("group", [1, 7, 16])
def test_a_loop_is_cut_at_the_same_token_however_many_come_in_a_step(server, group):
    server.say("ab" * 50, group)
    loop = {"min_pattern_size": 2, "max_pattern_size": 4, "min_count": 20}
    reply = post(server, repetition_detection=loop).json()
    assert reply["choices"][0]["message"]["content"] == "ab" * 32
    assert reply["usage"]["completion_tokens"] == 64
