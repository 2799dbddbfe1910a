"""Real processes, stopped in the ways that a cluster stops them."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.replies import events, refusal
from support.serving import serve

pytestmark = pytest.mark.full

TEXT = "/v1/completions"


def body(tokens, **more):
    return {"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True, **more}


def engine_core(server):
    (core,) = server.engine_cores()
    return core


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_two_frontends_count_and_store_together_and_drain_on_a_signal_to_the_group(tiny):
    with serve(*tiny, "--api-server-count", "2") as server, ThreadPoolExecutor(8) as pool:
        processes = server.descendants()
        before = server.metric("vllm:generation_tokens_total")
        # Each new connection goes to either frontend.
        for _ in range(20):
            server.http.post(TEXT, json=body(2), headers={"connection": "close"})

        assert server.metric("galley_requests_total", route=TEXT, status="200") == 20
        assert server.metric("vllm:generation_tokens_total") == before + 40

        turn = {"input": "Hi", "max_output_tokens": 1}
        for _ in range(8):
            reply = server.http.post("/v1/responses", json=turn, headers={"connection": "close"})
            turn["previous_response_id"] = reply.raise_for_status().json()["id"]

        replies = [pool.submit(server.http.post, TEXT, json=body(1000)) for _ in range(8)]
        while server.metric("galley_requests_in_flight") < 8:
            assert not any(reply.done() for reply in replies)
        os.killpg(server.process.pid, signal.SIGTERM)

        lengths = [reply.result().json()["usage"]["completion_tokens"] for reply in replies]
        assert lengths == [1000] * 8
        assert server.process.wait(60) == 0
        assert survivors(processes) == []


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_engine_ends_its_requests_and_the_server(tiny, fault):
    with serve(*tiny, "--stall-timeout", "5") as server:
        processes = server.descendants()
        with server.http.stream("POST", TEXT, json=body(8000, stream=True)) as stream:
            engine_core(server).send_signal(fault)
            text = stream.read().decode()

        assert events(text)[-1]["error"]["code"] == "engine_unavailable"
        assert server.process.wait(60) == 1
        assert survivors(processes) == []


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["asked", "killed"])
def test_a_server_stopped_during_the_load_leaves_nothing(tiny, stop):
    with serve(*tiny, wait=False) as server:
        while len(processes := server.descendants()) < 3:
            assert server.process.poll() is None, server.log()
            time.sleep(0.1)

        assert server.http.get("/health/live").status_code == 200
        assert refusal(server.http.post(TEXT, json=body(1)), 503)
        server.process.send_signal(stop)
        assert server.process.wait(60) == (0 if stop == signal.SIGTERM else -stop)
        assert survivors(processes) == []


def test_a_failure_in_a_worker_is_vllms_log_and_one_paragraph(tiny):
    without_weights = [tiny[0], *tiny[3:]]
    with serve(*without_weights, wait=False, env={"GALLEY_VERBOSE": "0"}) as server:
        assert server.process.wait(600) == 1
        log = server.log()

    assert "Traceback" not in log
    assert "Initializing a V1 LLM engine" in log
    assert "cannot start. Cannot find any model weights" in log.splitlines()[-1]
    assert "--load-format dummy" in log.splitlines()[-1]


def test_a_start_without_our_plugin_fails(tiny):
    with serve(*tiny, wait=False, env={"VLLM_PLUGINS": ""}) as server:
        assert server.process.wait(600) == 1
        assert "did not load Galley's plugin" in server.log()
