"""One real server of an OCR model, an embedding model and a chat model."""

import base64
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from support import ROOT
from support.ocr import pages
from support.serving import MINILM, SMOLLM, serve

pytestmark = pytest.mark.full

GRANITE, KEY = "ibm-granite/granite-docling-258M", "a-test-key"
HARBOUR = "The harbour master keeps the spare lanterns in Lisbon."
ORCHARD = "The orchard sold forty barrels of apples last autumn."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = Path(os.environ.get("SERVER_LOGS", tmp_path_factory.mktemp("logs")), "three.log")
    flags = ["--kv-cache-memory-bytes", "400M", "--api-key", KEY]
    env = {"VLLM_CPU_KVCACHE_SPACE": None}  # It would overrule the flag.
    with serve(GRANITE, MINILM, SMOLLM, *flags, api_key=KEY, env=env, log=log) as server:
        yield server


def slip(text):
    """A low page is a third of the work of a whole one."""
    page = pages.Page(size=(595, 145))
    page.write(60, 70, text, 14)
    return page


def scan(*texts):
    first, *others = (pages.picture(slip(text) if text else pages.Page()) for text in texts)
    return pages.saved(first, "PDF", resolution=144, save_all=True, append_images=others)


def data_url(document):
    return f"data:application/pdf;base64,{base64.b64encode(document).decode()}"


def test_each_model_has_its_own_recipe_and_share(server):
    cards = [(card.id, card.tasks[0]) for card in server.client.models.list()]
    assert cards == [(GRANITE, "ocr"), (MINILM, "embed"), (SMOLLM, "generate")]
    recipes = server.http.get("/v1/recipe").json()["data"]
    assert len({recipe["recipe"] for recipe in recipes}) == 3
    for recipe in recipes:
        assert "environment.OMP_NUM_THREADS" in [row["key"] for row in recipe["values"]]
    assert "/v1/ocr" in server.http.get("/openapi.json").json()["paths"]


def test_the_example_answers_with_the_page(server, tmp_path):
    (tmp_path / "apples.pdf").write_bytes(pages.pdf([slip(ORCHARD)]))
    (tmp_path / "port.PDF").write_bytes(scan(None, HARBOUR))
    question = "In which city are the spare lanterns kept?"
    command = [sys.executable, ROOT / "examples/ask_pdfs.py", tmp_path, question]
    env = os.environ | {"GALLEY_API_KEY": KEY}
    output = subprocess.check_output(
        [*command, "--url", server.url], env=env, text=True, timeout=800
    )

    *answer, place = output.splitlines()
    assert "Lisbon" in " ".join(answer)
    assert place == "(port.PDF, page 2)"


def test_the_text_model_is_asked_about_a_scan_which_is_read_once(server):
    file = server.client.files.create(file=("scan.pdf", scan(HARBOUR)), purpose="user_data")
    content = [{"type": "input_file", "file_id": file.id}]
    content += [{"type": "input_text", "text": "In which city are the spare lanterns kept?"}]
    turns = [{"role": "user", "content": content}]
    read = server.metric("galley_ocr_pages_total")

    options = {"model": SMOLLM, "temperature": 0, "max_output_tokens": 40}
    first = server.client.responses.create(input=turns, **options)
    assert "Lisbon" in first.output_text
    assert server.client.responses.retrieve(first.id).output_text == first.output_text
    server.client.responses.create(
        input="Who keeps them?", previous_response_id=first.id, **options
    )
    assert server.metric("galley_ocr_pages_total") == read + 1


def test_killing_one_engine_costs_the_other_models_no_request(server):
    """The OCR request also has the chat model fill an annotation."""
    enough = threading.Event()

    def chat():
        reasons = []
        while not enough.is_set():
            *_, last = server.client.completions.create(
                model=SMOLLM, prompt="One, two,", max_tokens=4, temperature=0, stream=True
            )
            reasons.append(last.choices[0].finish_reason)
        return reasons

    def embed():
        return server.client.embeddings.create(model=MINILM, input="Hello").data[0].embedding

    schema = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}}
    schema |= {"required": ["city"], "additionalProperties": False}
    body = {
        "model": "mistral-ocr-latest",
        "document": {"document_url": data_url(scan(HARBOUR))},
        "document_annotation_format": {
            "type": "json_schema",
            "json_schema": {"name": "place", "schema": schema},
        },
    }
    (core,) = (c for c in server.engine_cores() if any(_serves(p, MINILM) for p in c.parents()))
    before = embed()
    with ThreadPoolExecutor() as pool:
        try:
            chats = [pool.submit(chat) for _ in range(2)]
            reading = pool.submit(server.http.post, "/v1/ocr", json=body)
            until(lambda: server.metric("galley_requests_in_flight", model_name=GRANITE))
            core.kill()
            until(lambda: "Restarting it in" in server.log())
            with pytest.raises(openai.InternalServerError, match=f"{MINILM} has failed"):
                embed()
            assert server.http.get("/health/ready").status_code == 200
            until(lambda: server.http.get("/health/models").is_success)
        finally:
            enough.set()

    assert {reason for each in chats for reason in each.result()} == {"length"}
    reply = reading.result().raise_for_status().json()
    assert "Lisbon" in reply["pages"][0]["markdown"]
    assert json.loads(reply["document_annotation"]).keys() == {"city"}
    assert embed() == pytest.approx(before, abs=1e-5)
    restarts = [
        server.metric("galley_model_restarts_total", model_name=m) for m in (MINILM, SMOLLM)
    ]
    assert restarts == [1, 0]


def _serves(process, model):
    return model in process.cmdline() and "--uds" in process.cmdline()


def until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)
