import json
import re
import shlex

import httpx
import openai
import pytest

from support.replies import check, refusal

OPEN = {"/health", "/health/live", "/health/ready", "/ping", "/metrics", "/version"}


def test_the_model_is_listed_and_found_by_its_id(smollm):
    (model,) = smollm.client.models.list()

    assert smollm.client.models.retrieve(model.id).id == model.id
    check("Model", smollm.http.get(f"/v1/models/{model.id}").json())
    with pytest.raises(openai.NotFoundError, match=model.id):
        smollm.client.models.retrieve("other")


def test_the_recipe_shows_where_values_come_from(smollm):
    shown = smollm.http.get("/v1/recipe").json()
    rows = {row["key"]: row for row in shown["values"]}

    assert "smollm2" in shown["recipe"]
    assert rows["defaults.temperature"]["value"] == 0.2
    assert rows["mtp"]["value"] == "off"
    assert len(rows["workers"]["value"]) == 1
    assert all(row["origin"] for row in rows.values())


def test_the_key_guards_every_route_but_the_open_ones(smollm):
    with httpx.Client(base_url=smollm.url, trust_env=False) as stranger:
        paths = stranger.get("/openapi.json").json()["paths"]
        statuses = {
            path: stranger.request(method, path).status_code
            for path, methods in paths.items()
            for method in methods
        }

        assert "/tokenize" in statuses
        assert statuses == {path: 200 if path in OPEN else 401 for path in paths}
        assert stranger.get("/docs").status_code == 200
        assert refusal(stranger.get("/v1/models"), 401)["code"] == "invalid_api_key"


def test_the_curl_line_of_the_log_works_as_curl_sends_it(smollm):
    line = re.search(r"Try it: +(curl .*')", _messages(smollm))[1]
    *_, url, _, body = shlex.split(line)
    form = {"content-type": "application/x-www-form-urlencoded"}
    reply = smollm.http.post(url, content=body, headers=form)

    assert reply.json()["choices"][0]["message"]["content"]


def test_a_request_id_is_kept_or_made(smollm):
    def answered(**headers):
        return smollm.http.get("/v1/models", headers=headers).headers["x-request-id"]

    assert answered(**{"x-request-id": "mine-1"}) == "mine-1"
    assert answered() != answered()


def test_the_engine_counts_what_the_reply_reports(smollm):
    before = smollm.metric("vllm:generation_tokens_total")
    body = {"prompt": "Hi", "max_tokens": 7, "ignore_eos": True, "stream": True}
    smollm.http.post("/v1/completions", json=body)

    assert smollm.metric("vllm:generation_tokens_total") == before + 7


def test_the_start_shows_its_phases_and_the_summary_and_no_warning(smollm):
    start = smollm.log().partition("Try it:")[0]
    lines = _messages(smollm).partition("Try it:")[0].splitlines()

    assert len(lines) <= 20, lines
    assert not re.search("warning|error", start, re.IGNORECASE)
    assert re.search("Importing vLLM.*Loading the weights.*Warming up.*Ready in", start, re.DOTALL)


def test_no_process_but_the_first_has_imported_vllm(smollm):
    def loader(process):
        """Linux puts it at a random address in each new program."""
        return next(m.addr for m in process.memory_maps(grouped=False) if "/ld-" in m.path)

    engine = [process for process in smollm.descendants() if process.name().startswith("VLLM::")]

    assert len(engine) >= 2
    assert {loader(process) for process in engine} == {loader(smollm.frontend())}


def _messages(server):
    lines = server.log().splitlines()
    return "\n".join(json.loads(line)["message"] if line[:2] == '{"' else line for line in lines)
