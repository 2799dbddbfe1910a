"""The queue, and clients that leave, stall or flood."""

import json
import time

import pytest

from support.serving import eventually
from tests.http.harness import head, rest, sample, status, wire


def is_empty(front):
    admission = front.admission
    return not (admission.in_flight or admission.sequences or admission.size)


def test_the_excess_is_refused_while_the_rest_still_waits(start):
    front = start("--limit", "queue=3")
    waiting = [front.begin("wait") for _ in range(3)]
    eventually(lambda: front.gateway.working == 3)

    reply = front.post()
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert reply.json()["error"]["code"] == "limit_queue"
    assert front.http.get("/health/live").status_code == 200

    front.gateway.released = True
    assert [status(sock) for sock in waiting] == [200] * 3
    eventually(lambda: is_empty(front))
    assert front.post().status_code == 200


def test_a_request_counts_before_its_body_has_arrived(start):
    front = start("--limit", "queue=1")
    front.connect(head(100))
    eventually(lambda: front.admission.in_flight == 1)
    assert status(front.connect(head(100))) == 429


def test_each_choice_of_each_prompt_takes_a_place(start):
    front = start("--limit", "queue=7")
    front.begin("wait")
    eventually(lambda: front.gateway.working == 1)
    assert front.post(["a", "b"], n=3).status_code == 200
    assert front.post(n=7).json()["error"]["code"] == "limit_queue"
    eventually(lambda: front.admission.sequences == 1)


def test_bytes_are_bounded_over_all_requests(start):
    front = start("--limit", "queue_bytes=1000")
    front.begin("wait", user="u" * 600)
    eventually(lambda: front.gateway.working == 1)
    assert front.post("x" * 100).status_code == 200
    reply = front.post("x" * 600)
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, "limit_queue_bytes")


def test_a_request_that_is_alone_always_fits(start):
    front = start("--limit", "queue=1", "--limit", "queue_bytes=10")
    assert front.post("x" * 100, n=5).status_code == 200


def test_a_closed_queue_answers_503_and_lets_the_admitted_finish(start):
    front = start()
    admitted = front.begin("wait")
    eventually(lambda: front.gateway.working == 1)
    front.admission.close("The server is shutting down.")
    reply = front.post()
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "5")
    assert reply.json()["error"]["message"] == "The server is shutting down."
    front.gateway.released = True
    assert status(admitted) == 200


@pytest.mark.parametrize(
    "data",
    [wire("wait"), wire("wait", stream=True), wire("wait") * 2],
    ids=["waiting", "streaming", "pipelined"],
)
def test_a_client_that_leaves_frees_its_work(start, data, caplog):
    front = start()
    left = sample("galley_requests_total", route="/v1/completions", status="499")
    sock = front.connect(data)
    eventually(lambda: front.gateway.working == 1)
    sock.close()
    eventually(lambda: is_empty(front) and not front.gateway.working)
    eventually(
        lambda: sample("galley_requests_total", route="/v1/completions", status="499") == left + 1
    )
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_client_that_leaves_after_a_large_body_frees_its_work(start):
    front, data = start(), wire("wait", user="x" * 70_000)
    sock = front.connect(data[:1000])
    eventually(lambda: not is_empty(front))
    sock.sendall(data[1000:])  # More than uvicorn takes before it stops reading.
    eventually(lambda: front.gateway.working == 1)
    sock.close()
    eventually(lambda: is_empty(front) and not front.gateway.working)


def test_a_client_that_leaves_mid_upload_frees_its_place(start):
    front = start()
    sock = front.connect(head(100) + b"{")
    eventually(lambda: front.admission.size == 1)
    sock.close()
    eventually(lambda: is_empty(front))


def test_a_burst_is_served_whole_though_half_of_it_leaves(start):
    front = start()
    sockets = [front.begin("wait") for _ in range(120)]
    for sock in sockets[::2]:
        sock.close()
    front.gateway.released = True
    assert {status(sock) for sock in sockets[1::2]} == {200}
    eventually(lambda: is_empty(front))


def test_a_body_that_stops_gets_408(start):
    front = start("--limit", "read_seconds=0.3")
    reply = rest(front.connect(head(100) + b"{"))
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"limit_read_seconds" in reply
    eventually(lambda: is_empty(front))


def test_a_trickle_does_not_keep_a_body_alive(start):
    front = start("--limit", "read_seconds=0.3")
    sock = front.connect(head(10_000))
    eventually(lambda: front.admission.in_flight)
    for _ in range(500):
        if not front.admission.in_flight:
            break
        sock.sendall(b" ")
        time.sleep(0.02)
    else:
        pytest.fail("the trickle outlived its deadline")
    assert status(sock) == 408


def test_a_steady_upload_may_outlast_the_deadline(start):
    front = start("--limit", "read_seconds=1")
    body = json.dumps({"prompt": "hi"}).encode()
    sock = front.connect(head(15 * 65536 + len(body)))
    for _ in range(15):
        sock.sendall(b" " * 65536)
        time.sleep(0.1)
    sock.sendall(body)
    assert status(sock) == 200


@pytest.mark.parametrize("data", [b"", b"POST /v1/completions HTTP/1.1\r\nHo"])
def test_a_head_that_never_ends_is_dropped(start, data):
    front = start("--limit", "read_seconds=0.2")
    assert rest(front.connect(data)) == b""


def test_a_long_wait_for_the_engine_is_not_idleness(start):
    front = start("--limit", "read_seconds=0.5", "--limit", "write_seconds=0.1")
    sock = front.begin("wait")
    time.sleep(0.8)
    front.gateway.released = True
    assert status(sock) == 200


def test_a_client_that_stops_reading_is_dropped(start):
    front = start("--limit", "write_seconds=0.2")
    dropped = sample("galley_refusals_total", cause="limit_write_seconds")
    assert status(front.begin("flood", stream=True)) == 200
    eventually(lambda: is_empty(front))
    assert sample("galley_refusals_total", cause="limit_write_seconds") == dropped + 1


def test_a_client_that_reads_more_slowly_than_we_write_is_kept(start):
    front = start("--limit", "write_seconds=1")
    sock = front.begin("flood", stream=True)
    for _ in range(30):
        assert sock.recv(4 << 20)
        time.sleep(0.05)
    assert front.admission.in_flight == 1


def test_headers_are_bounded(start):
    front = start()
    assert front.post(headers={"cookie": "c" * 60_000}).status_code == 200
    assert front.post(headers={"cookie": "c" * 66_000}).status_code == 431
    endless = front.connect(b"GET / HTTP/1.1\r\nCookie: " + b"c" * 140_000)
    assert rest(endless) == b""


def test_pipelining_is_served_and_bounded(start):
    front = start()
    last = head(2, "Connection: close") + b"[]"
    assert rest(front.connect(wire("hi") * 10 + last)).count(b"HTTP/1.1 200") == 10
    assert rest(front.connect(wire("wait") * 100)) == b""
    eventually(lambda: is_empty(front))
