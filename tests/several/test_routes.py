"""Every kind of route through the front, over fake models."""

import json
import socket
import ssl

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.serving import eventually
from tests.several.conftest import CHAT, EMBED, KEY, OCR, ORIGIN, OTHER_KEY, fakes, in_flight

ROUTE = "/v1/completions"


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize(
    ("route", "name", "answers"),
    [
        (ROUTE, None, CHAT),
        (ROUTE, "", CHAT),
        (ROUTE, OCR, OCR),
        ("/v1/messages", None, CHAT),
        ("/v1/embeddings", None, EMBED),
        ("/v1/rerank", None, EMBED),
        ("/tokenize", EMBED, EMBED),
        ("/v1/ocr", None, OCR),
        ("/v1/ocr", "mistral-ocr-latest", OCR),
    ],
)
def test_the_named_model_answers_or_else_the_one_made_for_the_route(server, route, name, answers):
    assert server.http.post(route, json={"model": name}).json()["model"] == answers


@pytest.mark.parametrize(
    ("route", "name", "error"),
    [
        (ROUTE, "gpt-4", (404, "model_not_found")),
        (ROUTE, "mistral-ocr-latest", (404, "model_not_found")),
        (ROUTE, EMBED, (400, "wrong_model_kind")),
        ("/classify", None, (400, "wrong_model_kind")),
        ("/v1/ocr", CHAT, (400, "unsupported_model")),
        ("/tokenize", None, (400, "missing_required_parameter")),
    ],
)
def test_a_refusal_lists_the_models(server, route, name, error):
    reply = server.http.post(route, json={"model": name})
    assert error_of(reply) == error
    assert all(model in reply.json()["error"]["message"] for model in (CHAT, EMBED, OCR))


def test_bad_bodies_are_refused_in_the_routes_format(server):
    assert error_of(server.http.post(ROUTE, json={"model": ["a"]})) == (400, "invalid_value")
    assert error_of(server.http.post(ROUTE, content=b"{")) == (400, "invalid_json")
    assert error_of(server.http.post(ROUTE, content=bytes(2_000_001))) == (413, "limit_body_bytes")
    assert server.http.post("/v1/messages", json={"model": "x"}).json()["type"] == "error"
    assert error_of(server.http.get(ROUTE)) == (405, "method_not_allowed")
    assert error_of(server.http.get("/facts")) == (404, "unknown_url")


def test_a_large_chunked_body_arrives_whole(server):
    prompt = "é" * 900_000
    body = json.dumps({"prompt": prompt, "model": OCR}, ensure_ascii=False).encode()
    reply = server.http.post(ROUTE, content=iter([body[:1001], body[1001:]])).json()
    assert (reply["model"], reply["prompt"]) == (OCR, prompt)


def test_a_form_names_its_model(server):
    def upload(model):
        return server.http.post("/v1/ocr", data={"model": model}, files={"file": b"the scan"})

    assert "\r\n\r\nthe scan\r\n" in upload(OCR).json()["body"]
    assert error_of(upload("other")) == (404, "model_not_found")


def test_the_model_learns_the_owner_from_the_front_alone(server):
    def seen(key, **headers):
        headers["authorization"] = f"Bearer {key}"
        return server.http.post(ROUTE, json={}, headers=headers)

    first, second = seen(KEY).json(), seen(OTHER_KEY).json()
    assert first["owner"] != second["owner"]
    assert KEY not in json.dumps(first)
    claimed = seen(KEY, **{"x-galley-owner": second["owner"], "x-request-id": "mine"})
    assert (claimed.json()["owner"], claimed.json()["id"]) == (first["owner"], "mine")
    assert claimed.headers.get_list("x-request-id") == ["mine"]
    assert error_of(seen("wrong")) == (401, "invalid_api_key")
    eventually(lambda: "[mine]" in server.log())
    (line,) = (line for line in server.log().splitlines() if "[mine]" in line)
    assert line.startswith(f"[{CHAT}] ") and f"POST {ROUTE} 200" in line


def test_origins_are_checked_once(server):
    reply = server.http.post(ROUTE, json={}, headers={"origin": ORIGIN})
    assert (reply.status_code, reply.headers.get_list("access-control-allow-origin")) == (
        200,
        [ORIGIN],
    )
    reply = server.http.post(ROUTE, json={}, headers={"origin": "https://other.test"})
    assert error_of(reply) == (403, "origin_not_allowed")


def test_a_stream_arrives_as_it_is_written(server):
    with server.http.stream("POST", ROUTE, json={"prompt": "wait", "stream": True}) as reply:
        lines = filter(None, reply.iter_lines())
        assert reply.headers["content-type"].startswith("text/event-stream")
        assert next(lines).startswith('data: {"pid"')
        (server.folder / "go").touch()
        assert list(lines) == ["data: [DONE]"]


def begin(server, **body):
    data = json.dumps(body)
    head = f"POST {ROUTE} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {KEY}\r\n"
    sock = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    sock.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
    return sock


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_the_models_work(server, stream):
    before = server.metric("galley_requests_total", status="499")
    with begin(server, prompt="wait", stream=stream):
        eventually(lambda: in_flight(server, CHAT) == 1)
    eventually(lambda: in_flight(server, CHAT) == 0)
    assert server.metric("galley_requests_total", status="499") == before + 1


def test_a_client_that_does_not_read_is_dropped(server):
    with begin(server, prompt="flood", stream=True):
        eventually(lambda: server.metric("galley_refusals_total", cause="limit_write_seconds"))
        eventually(lambda: in_flight(server, CHAT) == 0)


def test_one_models_full_queue_leaves_room_for_the_others(server):
    waiting = [begin(server, prompt="wait") for _ in range(4)]
    eventually(lambda: in_flight(server, CHAT) == 4)
    refused = server.http.post(ROUTE, json={"prompt": "x" * 1_500_000})
    assert (*error_of(refused), refused.headers["retry-after"]) == (429, "limit_queue", "1")
    assert server.http.post("/v1/embeddings", json={}).status_code == 200
    for sock in waiting:
        sock.close()


def test_models_and_recipes_are_listed(server):
    cards = [(card.id, card.tasks[0], card.status) for card in server.client.models.list()]
    assert cards == [(OCR, "ocr", "ready"), (CHAT, "generate", "ready"), (EMBED, "embed", "ready")]
    assert server.client.models.retrieve(EMBED).id == EMBED
    assert server.http.get("/v1/recipe", params={"model": CHAT}).json()["recipe"] == "chat"
    recipes = server.http.get("/v1/recipe").json()["data"]
    assert [recipe["model"] for recipe in recipes] == [OCR, CHAT, EMBED]
    assert error_of(server.http.get("/v1/recipe?model=x")) == (404, "model_not_found")
    assert server.http.get("/version").json()["version"] == "0"


@pytest.mark.parametrize("path", ["/", "/docs", "/static/main.js"])
def test_the_page_is_served_without_a_key(server, path):
    assert httpx.get(f"{server.url}{path}", trust_env=False).status_code == 200


def test_metrics_count_a_request_once_under_its_model(server):
    labels = {"route": "/v2/embed", "status": "200"}
    server.http.post("/v2/embed", json={}).raise_for_status()
    eventually(lambda: server.metric("galley_requests_total", model_name=EMBED, **labels) == 1)
    assert server.metric("galley_requests_total", **labels) == 1
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    series = [(s.name, *sorted(s.labels.items())) for family in families for s in family.samples]
    assert len(set(series)) == len(series)


def test_an_operators_route_takes_the_model_in_its_query(server):
    assert server.http.get("/is_sleeping", params={"model": OCR}).json() == {"is_sleeping": OCR}
    assert error_of(server.http.get("/is_sleeping")) == (400, "missing_required_parameter")
    assert server.http.post("/stop_profile").status_code == 200  # Only one has it on.
    assert "VLLM_SERVER_DEV_MODE" in server.http.post("/reset_mm_cache").text


@pytest.mark.parametrize(("name", "answers"), [(OCR, OCR), (None, CHAT)])
def test_a_batch_runs_on_the_model_that_its_lines_name(server, name, answers):
    client = server.client
    lines = b"broken\n" + json.dumps({"custom_id": "a", "body": {"model": name}}).encode()
    file = client.files.create(file=("input.jsonl", lines), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=ROUTE, completion_window="24h")
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed")
    output = client.batches.retrieve(batch.id).output_file_id
    assert client.files.content(output).json()["response"]["body"]["model"] == answers
    theirs = server.http.get(
        f"/v1/files/{output}", headers={"authorization": f"Bearer {OTHER_KEY}"}
    )
    assert theirs.status_code == 404


def test_a_job_names_its_model_itself_or_in_its_requests(server):
    def create(**fields):
        job = {"endpoint": ROUTE, "requests": [{"body": {"model": OCR}}]} | fields
        return server.http.post("/v1/batch/jobs", json=job)

    assert create().json()["model"] == OCR
    assert create(model=CHAT, requests=[{"body": {}}]).json()["model"] == CHAT
    assert error_of(create(model="other")) == (404, "model_not_found")
    assert error_of(create(model=EMBED)) == (400, "wrong_model_kind")
    assert create(endpoint="/v1/none").json()["error"]["param"] == "endpoint"
    assert create(requests=[], input_files=["file-0"]).status_code == 404


def test_tls_ends_at_the_front(tmp_path, pem):
    with fakes(tmp_path, CHAT, EMBED, "--ssl-certfile", pem) as server:
        url, name = server.url.replace("http:", "https:"), {"sni_hostname": "files.test"}
        with httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=pem)) as client:
            eventually(lambda: client.get("/health/models", extensions=name).is_success)
            replies = [
                client.post(route, json={}, extensions=name) for route in (ROUTE, "/v1/embeddings")
            ]
    assert [reply.json()["model"] for reply in replies] == [CHAT, EMBED]
