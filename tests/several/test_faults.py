"""A model that dies, a start that fails, and a drain."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from support.serving import eventually
from tests.several.conftest import CHAT, EMBED, OCR, fakes, in_flight

ROUTE = "/v1/completions"


def test_a_dead_model_is_a_503_until_it_has_been_restarted(server):
    http = server.http
    with (
        ThreadPoolExecutor() as pool,
        http.stream("POST", ROUTE, json={"prompt": "half", "stream": True}) as stream,
    ):
        whole = pool.submit(http.post, ROUTE, json={"prompt": "wait"})
        other = pool.submit(http.post, ROUTE, json={"prompt": "wait", "model": OCR})
        eventually(lambda: (in_flight(server, CHAT), in_flight(server, OCR)) == (2, 1))
        events = (line.removeprefix("data: ") for line in stream.iter_lines() if line)
        (server.folder / "broken").touch()
        os.kill(json.loads(next(events))["pid"], signal.SIGKILL)
        error, last = events
        assert (json.loads(error)["error"]["code"], last) == ("model_unavailable", "[DONE]")
        assert whole.result().status_code == 503
        (server.folder / "go").touch()
        assert other.result().json()["model"] == OCR

    eventually(lambda: f"[{CHAT}] galley: cannot start" in server.log())
    refused = http.post(ROUTE, json={})
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
    assert CHAT in refused.json()["error"]["message"]
    probe = httpx.get(f"{server.url}/health/models", trust_env=False)
    assert (probe.status_code, probe.json()["models"][CHAT]) == (503, "restarting")
    assert httpx.get(f"{server.url}/health/ready", trust_env=False).status_code == 200
    assert server.client.models.retrieve(CHAT).status == "restarting"
    assert [server.metric("galley_model_up", model_name=name) for name in (CHAT, EMBED)] == [0, 1]
    assert server.client.files.create(file=b"kept", purpose="user_data").bytes == 4

    (server.folder / "broken").unlink()
    eventually(lambda: http.post(ROUTE, json={}).is_success)
    assert server.metric("galley_model_restarts_total", model_name=CHAT) >= 2
    assert re.findall(r"Restarting it in (\S+) s", server.log())[:2] == ["0.05", "0.1"]


@pytest.mark.full
def test_a_model_that_cannot_start_stops_the_server(tmp_path):
    with fakes(tmp_path, CHAT, "fake/missing", wait=False) as server:
        assert server.process.wait(120) == 1
        last = server.log().splitlines()[-1]
        assert last.startswith("galley: cannot start. fake/missing: It is broken.")
        assert "Traceback" not in server.log()


@pytest.mark.full
@pytest.mark.parametrize(("seconds", "ending"), [(60, "data: [DONE]"), (1, "shut down before")])
def test_sigterm_drains(tmp_path, seconds, ending):
    config = {"models": [CHAT, {"model": EMBED}], "shutdown-timeout": seconds, "log_format": "json"}
    (tmp_path / "models.yaml").write_text(json.dumps(config))
    with fakes(tmp_path, "--config", "models.yaml", "--root-path", "/proxy") as server:
        processes = server.descendants()
        with server.http.stream("POST", ROUTE, json={"prompt": "wait", "stream": True}) as reply:
            server.process.terminate()
            if seconds > 1:
                eventually(lambda: server.http.get("/health").json()["status"] == "draining")
                assert server.http.post("/v1/embeddings", json={}).status_code == 503
                (tmp_path / "go").touch()
            assert ending in reply.read().decode().split("\n\n")[1]
        assert server.process.wait(60) == 0
        eventually(lambda: not any(map(_is_alive, processes)))
        records = [json.loads(line) for line in server.log().splitlines()]
        assert (CHAT, ROUTE) in [(record.get("model"), record.get("route")) for record in records]


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
