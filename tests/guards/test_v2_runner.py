"""The limits on vLLM's V2 runner, whose fixed tables a CPU never meets."""

import contextlib

import httpx
import pytest

from tests import shapes
from tests.guards import oddities
from tests.guards.capacities import DEAD_ENDS, REFUSED, SERVED, complete
from tests.serving import serve, stock

pytestmark = pytest.mark.gpu

FLAGS = ("--load-format", "dummy", "--max-model-len", "2048", *shapes.gpu_flags(graphs=False))
V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = shapes.write("llama", tmp_path_factory.mktemp("llama"))
    with (
        serve(model, *FLAGS, env=V2, wait=False) as ours,
        stock(model, *FLAGS, env=V2, wait=False) as theirs,
    ):
        ours.wait_ready()
        yield ours, theirs


@pytest.fixture
def galley(servers):
    yield servers[0]
    assert complete(servers[0], {}).status_code == 200, servers[0].log()[-6000:]


@pytest.mark.parametrize("name", SERVED)
def test_a_full_table_is_served(galley, name):
    reply = complete(galley, SERVED[name])
    assert (reply.status_code, oddities.failure(reply)) == (200, None), reply.text


@pytest.mark.parametrize("name", REFUSED)
def test_one_too_many_is_refused(galley, name):
    fields, param = REFUSED[name]
    reply = complete(galley, fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("name", DEAD_ENDS)
def test_masks_that_leave_no_token(galley, name):
    assert oddities.failure(complete(galley, DEAD_ENDS[name])) is None


def test_odd_values(galley):
    failures, statuses = oddities.sweep(galley, "completion")
    assert not failures
    assert {200, 400} <= statuses


def test_the_tables_are_as_small_as_we_think(servers):
    """Stock vLLM serves a full table, and its engine ends at one entry more."""
    theirs = servers[1]
    theirs.wait_ready()
    assert complete(theirs, SERVED["full logit bias"]).status_code == 200
    with contextlib.suppress(httpx.TransportError):
        assert complete(theirs, REFUSED["logit bias"][0]).status_code == 500
    theirs.process.wait(60)
    assert "Too many logit bias tokens" in theirs.log()
