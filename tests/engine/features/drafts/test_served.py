"""Look-up drafts against `--drafts off`, on a small random model: V2 on a GPU, and V1 on a CPU.

SERVER_LOGS names a folder that keeps the servers' logs.
"""

import contextlib
import json
import math
import os
import random
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import serving, shapes
from support.drafts import chat, count_near_ties, parting, predict, write_typist
from support.ocr import checkpoint
from support.ocr.chat import ask, blank, recipe
from tests.conftest import HAS_GPU

pytestmark = pytest.mark.full

LENGTH, CROWD = 128, 256 if HAS_GPU else 8
NEAR_TIE = 0.05 if HAS_GPU else 1e-3
A, B = 67, 68  # "a" and "b"
BLOCKER = "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor"
GRAPHS = ["--compilation-config", json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"})]
ROOM = [*shapes.gpu_flags(batch=CROWD)[:-2], *GRAPHS] if HAS_GPU else ["--enforce-eager"]
TYPIST = [*ROOM, "--dtype", "float16" if HAS_GPU else "float32", "--max-model-len", "512"]
TYPIST += ["--logits-processors", BLOCKER, "--block-size", "32", "--enable-log-requests"]
# Each of the crowd comes to need 5 blocks, so some of it is preempted.
TIGHT = ["--num-gpu-blocks-override", "48" if HAS_GPU else "20"]
# These show a near-tie among the tokens that a request's fields leave.
PROCESSED = ["--logprobs-mode", "processed_logprobs"]
WINDOW = ["--anchored-window", "24"]
DUMMY = ["--load-format", "dummy", "--max-model-len", "2048"]
ENGINES = {
    "off": ("typist", [*TYPIST, *PROCESSED]),
    "on": ("typist", [*TYPIST, *PROCESSED, *TIGHT, "--drafts", "on"]),
    "anchored_off": ("typist", [*TYPIST, *WINDOW]),
    "anchored_on": ("typist", [*TYPIST, *WINDOW, "--drafts", "on"]),
    "ocr": ("deepseek-ocr-small", ROOM),
    "mtp": ("deepseek-v3", [*DUMMY, *shapes.gpu_flags(rows_per_request=4), "--drafts", "on"]),
}


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """Starts, side by side, those that the selected tests use."""
    folder = tmp_path_factory.mktemp("drafts")
    logs = Path(os.environ.get("SERVER_LOGS", folder))
    tests = [item for item in request.session.items if item.module is request.module]
    runs = [item for item in tests if HAS_GPU or not item.get_closest_marker("gpu")]
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, (shape, flags) in ENGINES.items():
            if any(name in item.fixturenames for item in runs):
                model = folder / shape
                if shape == "typist":
                    model.exists() or write_typist(model)
                else:
                    (checkpoint.write if name == "ocr" else shapes.write)(shape, model)
                starting = serving.serve(model, *flags, wait=False, log=logs / f"drafts-{name}.log")
                servers[name] = stack.enter_context(starting)
        yield servers


def _fixture(name):
    @pytest.fixture(name=name)
    def ready(engines):
        engines[name].wait_ready()
        return engines[name]

    return ready


off, on, anchored_off, anchored_on, ocr, mtp = map(_fixture, ENGINES)


def one(server, number, prediction=None, **fields):
    return chat(server, f"Question {number}", LENGTH, prediction, **fields)[0]


def many(server, predictions, **fields):
    with ThreadPoolExecutor(len(predictions)) as pool:
        return list(pool.map(lambda each: one(server, *each, **fields), enumerate(predictions)))


def clear_question(server, length):
    """One whose reply has no near-tie, so that it must come out the same."""
    questions = (f"Question {number}" for number in range(200))
    return next(q for q in questions if min(chat(server, q, length)[0].gaps) > NEAR_TIE / 2)


def edited(text):
    """Wrong at two places, so that drafts are cut at many depths."""
    return f"{text[:37]} {text[37:81]}{text[84:]}"


def noise(size):
    return "".join(random.Random(size).choices(string.ascii_letters + string.punctuation, k=size))


def assert_same(drafted, plain):
    ties = count_near_ties(drafted, plain, NEAR_TIE)
    assert HAS_GPU or ties <= len(plain) // 4  # float32 has next to none
    print(f"{ties} of {len(plain)} part at a near-tie")


def test_greedy_output_and_its_logprobs_are_the_same(on, off):
    plain = [one(off, number) for number in range(4)]
    steps = on.metric("vllm:spec_decode_num_drafts_total")
    drafted = [one(on, number, edited(each.text)) for number, each in enumerate(plain)]
    assert_same(drafted, plain)
    best = max(drafted, key=lambda reply: reply.accepted)
    assert 0.6 * LENGTH < best.accepted < LENGTH
    assert best.rejected > 0
    assert on.metric("vllm:spec_decode_num_drafts_total") > steps
    counted = on.metric("galley_accepted_tokens_total", source="reference")
    assert sum(reply.accepted for reply in drafted) <= counted
    assert counted < on.metric("galley_drafted_tokens_total", source="reference")


def test_a_crowd_keeps_its_references_apart_through_preemption(on, off):
    plain = many(off, [None] * CROWD)
    # The model writes no spaces, so those can count a token only from another's reference.
    given = [reply.text if number % 2 else " " * 8 for number, reply in enumerate(plain)]
    preempted = on.metric("vllm:num_preemptions_total")
    drafted = many(on, given)
    assert_same(drafted, plain)
    assert on.metric("vllm:num_preemptions_total") > preempted
    assert {reply.accepted for reply in drafted[::2]} == {0}
    assert sum(reply.accepted for reply in drafted[1::2]) > 0.25 * LENGTH * CROWD / 2


def test_a_slot_forgets_the_reference_of_a_finished_or_aborted_request(on, off):
    text = one(off, 0).text
    assert one(on, 0, text).accepted > 0
    messages = [{"role": "user", "content": "Question 0"}]
    options = {"model": on.model, "messages": messages, "temperature": 0, "stream": True}
    with on.client.chat.completions.create(prediction=predict(text), **options) as stream:
        next(stream)
    serving.eventually(lambda: not on.metric("vllm:num_requests_running"))
    before = on.metric("galley_drafted_tokens_total", source="reference")
    assert one(on, 0).accepted is None
    assert on.metric("galley_drafted_tokens_total", source="reference") == before
    assert one(on, 0, " " * 8).accepted == 0


def test_each_choice_drafts_from_the_reference(on, off):
    question, fields = clear_question(off, 48), {"temperature": 0.5, "top_k": 1}
    plain = chat(off, question, 48, n=3, **fields)
    drafted = chat(on, question, 48, plain[0].text, n=3, **fields)
    assert_same(drafted, plain)
    assert 2 * 48 * 0.6 < drafted[0].accepted < 3 * 48


@pytest.mark.parametrize(
    "hostile",
    [noise(2_000_000), shapes.EOS * 999, "<image>\0\ufffd" * 99, "a" * 99_999],
    ids=["huge", "ends", "odd", "flat"],
)
def test_a_hostile_reference_changes_nothing(on, off, hostile):
    assert_same([one(on, 2, hostile)], [one(off, 2)])


def test_a_reference_is_not_logged(on):
    one(on, 3, "a-private-reference")
    assert "a-private-reference" not in on.log()
    assert "galley_reference" not in on.log()


def test_a_seed_gives_the_same_sample_whatever_is_drafted(on, off):
    pairs = []
    for seed in range(6):
        fields = {"temperature": 0.8, "top_k": 20, "seed": seed}
        plain = chat(off, "Question", 48, **fields)[0]
        pairs.append((chat(on, "Question", 48, edited(plain.text), **fields)[0], plain))
    same = [drafted for drafted, plain in pairs if parting(drafted, plain) is None]
    # Rounding can turn a draw on a GPU.
    assert len(same) >= (3 if HAS_GPU else 6)
    assert min(reply.accepted for reply in same) > 20


def test_greedy_and_seeded_requests_share_steps_with_drafts_of_every_length(on, off):
    def ask(server, number, prediction=None):
        fields = (
            {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": number} if number % 2 else {}
        )
        return chat(server, f"Question {number}", 48, prediction, **fields)[0]

    plain = [ask(off, number) for number in range(8)]
    given = [edited(reply.text) if at < 6 else None for at, reply in enumerate(plain)]
    with ThreadPoolExecutor(8) as pool:
        drafted = list(pool.map(ask, [on] * 8, range(8), given))
    assert_same(drafted[::2], plain[::2])
    seeded = zip(drafted[1::2], plain[1::2], strict=True)
    assert sum(parting(*pair) is None for pair in seeded) >= (2 if HAS_GPU else 4)
    assert sum(reply.accepted for reply in drafted[1:6:2]) > 48


def test_samples_keep_the_models_distribution(on):
    """Each token is "a" or "b", and the reference is all "a"."""
    before = on.metric("galley_accepted_tokens_total")
    fields = {"allowed_token_ids": [A, B], "temperature": 2, "n": 2}
    surplus = variance = 0
    for number in range(16):
        for reply in chat(on, f"Toss {number}", 64, "a" * 400, **fields):
            for token, logprob in zip(reply.ids, reply.logprobs, strict=True):
                chance = math.exp(logprob) if token == A else 1 - math.exp(logprob)
                surplus += (token == A) - chance
                variance += chance * (1 - chance)
    assert on.metric("galley_accepted_tokens_total") - before > 100
    assert abs(surplus) < 4.5 * math.sqrt(variance)


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {A: 100}, "vllm_xargs": {"ngram_size": 5, "window_size": 20}},
        {"allowed_token_ids": [A, B, 69], "vllm_xargs": {"ngram_size": 4, "window_size": 12}},
        {"structured_outputs": {"regex": "([a-f]{7}-[0-9]{3},){9}"}},
        {"presence_penalty": 1, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
        {"bad_words": ["ab", "ba"], "allowed_token_ids": [A, B, 69]},
        {"temperature": 1, "min_p": 1.0},
    ],
    ids=["blocker", "blocker-of-three", "grammar", "penalties", "bad-words", "min-p"],
)
def test_fields_hold_for_every_token_of_a_draft(on, off, fields):
    plain = one(off, 5, **fields)
    # The second is what the model would write without them.
    unbound = {name: fields[name] for name in fields.keys() & {"logit_bias", "allowed_token_ids"}}
    drafted = [one(on, 5, text, **fields) for text in (plain.text, one(off, 5, **unbound).text)]
    assert_same(drafted, [plain] * 2)
    assert drafted[0].accepted > 0


def test_a_stop_string_and_a_loop_end_at_the_same_token(on, off):
    question = clear_question(off, 32)
    text = chat(off, question, 64)[0].text
    loop = {"min_pattern_size": 1, "max_pattern_size": 4, "min_count": 8}
    for given, fields in (
        (text, {"stop": [text[20:26]]}),
        ("a" * 200, {"logit_bias": {A: 100}, "repetition_detection": loop}),
    ):
        (plain,) = chat(off, question, 64, **fields)
        (drafted,) = chat(on, question, 64, given, **fields)
        assert len(plain.ids) <= 32
        assert (drafted.text, drafted.ids) == (plain.text, plain.ids)
        assert drafted.accepted is not None


def test_a_reply_may_fill_the_context(on, off):
    plain = chat(off, "x" * 400, 512)[0]
    drafted = chat(on, "x" * 400, 512, plain.text + "more")[0]
    assert_same([drafted], [plain])
    assert len(drafted.ids) == len(plain.ids) < 112


def test_the_anchored_window_holds(anchored_on, anchored_off):
    plain = many(anchored_off, [None] * CROWD)
    drafted = many(anchored_on, [edited(reply.text) for reply in plain])
    assert_same(drafted, plain)
    assert max(reply.accepted for reply in drafted) > 0.6 * LENGTH


@pytest.mark.gpu
def test_every_length_has_full_graphs_on_the_v2_runner(on, anchored_on, ocr):
    for server in (on, anchored_on, ocr):
        (worker,) = recipe(server)["workers"]
        assert worker["drafts"] == {"runner": "v2", "lengths_in_graphs": [0, 1, 3, 7, 15]}
        assert max(recipe(server)["engine.cudagraph_capture_sizes"]) == 2048


@pytest.mark.gpu
def test_an_ocr_model_drafts_by_default_and_its_blocker_holds(ocr):
    extra = {"logit_bias": {A: 100}, "prediction": predict("a" * 99)}
    reply = ask(ocr, blank(300, 200), length=32, extra=extra, image_mode="tiny")
    assert [token == A for token in reply.choices[0].token_ids[:31]] == [True] * 30 + [False]
    assert ocr.metric("galley_accepted_tokens_total") >= 20


@pytest.mark.gpu
def test_beside_mtp_a_long_match_replaces_its_draft(mtp):
    """Random weights make MTP's drafts wrong."""
    reply = chat(mtp, "Question", LENGTH, "a" * 300, logit_bias={A: 100})[0]
    assert reply.ids == [A] * LENGTH
    assert mtp.metric("galley_drafted_tokens_total", source="mtp") > 0
    looked_up = (
        mtp.metric("galley_accepted_tokens_total", source=s) for s in ("reference", "context")
    )
    assert sum(looked_up) > 0.4 * LENGTH
