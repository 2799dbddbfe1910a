"""Galley's real frontend in this process, over an engine core that replays given tokens.

For faults, and for output that no small model would produce. Everything from the socket down to
vLLM's detokenizer is real.

    with scripted(model, "--reasoning-parser", "qwen3") as server:
        server.say("<think>Hm</think>Hi", group=2)
        server.client.chat.completions.create(...)
"""

import asyncio
import contextlib
import os
import tempfile
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import uvloop

from galley.server.cli.serve import make_parser, read_flags
from galley.server.engine.base.launch import CoreLink
from galley.server.http.port import Port
from galley.server.runtime.frontend import Frontend
from support.serving import Server


class Core:
    """Stands in for vLLM's client of the engine-core process."""

    def __init__(self):
        self.resources = SimpleNamespace(engine_dead=False)
        self.engine_ranks_managed = [0]
        self.steps = [[0], [0]]  # the token ids of each step, or an exception to raise
        self.finish = "stop"  # or None, to hang after the last step
        self.pause = 0.002  # between steps; without one, the frontend merges them
        self.odds = {}  # by position: the token's probability, and the id of a likelier one or None
        self.frozen = False
        self.requests = []
        self.running = {}
        self._outputs = asyncio.Queue()

    async def add_request_async(self, request):
        self.requests.append(request)
        self.running[request.request_id] = asyncio.create_task(self._play(request))

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            if task := self.running.pop(request_id, None):
                task.cancel()

    async def get_output_async(self):
        outputs = await self._outputs.get()
        if isinstance(outputs, Exception):
            raise outputs
        return outputs

    async def get_supported_tasks_async(self):
        if self.frozen:
            await asyncio.Event().wait()
        return ("generate",)

    async def collective_rpc_async(self, *_):
        return [{}]

    async def call_utility_async(self, *_):
        """Every grammar compiles."""

    async def reset_mm_cache_async(self):
        pass

    def shutdown(self, timeout=None):
        pass

    async def _play(self, request):
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

        steps, finish, room = self.steps, self.finish, request.sampling_params.max_tokens
        odds, written = self.odds, 0
        for number, step in enumerate(steps, 1):
            await asyncio.sleep(self.pause)
            if self.frozen:
                return
            if isinstance(step, Exception):
                self._outputs.put_nowait(step)
                return
            tokens, room = step[:room], room - len(step)
            reason = finish if number == len(steps) else None
            if room < 0 or (room == 0 and reason is None):
                reason = "length"
            output = EngineCoreOutput(
                request.request_id, tokens, finish_reason=reason and FinishReason[reason.upper()]
            )
            if request.sampling_params.logprobs is not None:
                output.new_logprobs = _logprobs(tokens, written, odds)
            written += len(tokens)
            self._outputs.put_nowait(EngineCoreOutputs(outputs=[output]))
            if reason:
                self.running.pop(request.request_id, None)
                return


def _logprobs(tokens, start, odds):
    """Each row has the chosen token, then the two likeliest."""
    from vllm.v1.outputs import LogprobsLists

    ids, shares = [], []
    for at, token in enumerate(tokens, start):
        share, likelier = odds.get(at, (1.0, None))
        ids.append([token, token, 0] if likelier is None else [token, likelier, token])
        shares.append([share, share, 1e-9] if likelier is None else [share, 1 - share, share])
    ranks = np.array([1 + (row[0] != row[1]) for row in ids])
    return LogprobsLists(np.array(ids), np.log(shares), ranks)


class Role:
    is_primary = True

    def __init__(self, words, parser, settings, core):
        self._arguments = words, parser, settings
        self._core = core
        self.may_load = threading.Event()

    def load(self):
        from vllm import envs
        from vllm.v1.engine.core_client import EngineCoreClient

        from galley.server.engine.startup import plan, start

        self.may_load.wait()
        envs.disable_envs_cache()  # another server may be running in this process
        launch = plan.make_launch(*self._arguments)
        with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=self._core):
            return start.RunningEngine(launch, CoreLink())

    async def on_loaded(self, gateway):
        pass

    async def until_failure(self):
        await asyncio.Event().wait()

    def begin_drain(self):
        pass

    def stop(self, running, *, failed):
        if running is not None:
            running.stop(0)


class Scripted(Server):
    def __init__(self, model, flags):
        parser = make_parser()
        settings, guards, words = read_flags(parser, [str(model), "--port", "0", *map(str, flags)])
        os.environ.update(guards.limits.engine_environment())
        self.listener = Port(settings)
        super().__init__(None, self.listener.address[1], None, next(iter(guards.api_keys), None))
        self.core = Core()
        self.role = Role(words, parser, settings, self.core)
        self.front = Frontend(settings, guards, self.listener.channels[0])
        self.outcome = None  # the exit code, or what start-up raised
        self.thread = threading.Thread(target=lambda: uvloop.run(self._run()), daemon=True)
        self.thread.start()

    @property
    def backend(self):
        return self.front.state.gateway.backend

    @property
    def tokenizer(self):
        return self.backend.engine.renderer.tokenizer

    @property
    def params(self):
        """The SamplingParams that last reached the engine."""
        return self.core.requests[-1].sampling_params

    @property
    def prompt(self):
        return self.tokenizer.decode(self.core.requests[-1].prompt_token_ids)

    def say(self, text, group=1):
        """Answer with `text`, then EOS. `group` is the tokens a step: a number or an iterator."""
        ids = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
        self.core.steps, self.core.finish = [], "stop"
        while ids:
            size = group if isinstance(group, int) else next(group)
            self.core.steps.append(ids[:size])
            ids = ids[size:]

    def wait_ready(self, timeout=None):
        self.role.may_load.set()
        while self.front.state.status == "loading":
            if not self.thread.is_alive():
                raise self.outcome
            time.sleep(0.02)

    def kill_engine(self):
        from vllm.v1.engine.exceptions import EngineDeadError

        self.core.resources.engine_dead = True
        self._loop.call_soon_threadsafe(self.core._outputs.put_nowait, EngineDeadError())

    def terminate(self):
        """What SIGTERM does."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.front.stopping.set)

    def stop(self):
        self.http.close()
        self.terminate()
        self.thread.join(30)
        self.listener.channels[0].close()
        self.listener.process.wait(30)

    async def _run(self):
        self._loop = asyncio.get_running_loop()
        try:
            self.outcome = await self.front.run(self.role)
        except Exception as error:
            self.outcome = error


@contextlib.contextmanager
def scripted(model, *flags, wait=True):
    # A launch sets variables, which real servers started later must not inherit.
    with (
        tempfile.TemporaryDirectory() as state,
        mock.patch.dict(os.environ, VLLM_NO_USAGE_STATS="1", XDG_STATE_HOME=state),
    ):
        server = Scripted(model, ["--enforce-eager", "--shutdown-timeout", "1", *flags])
        try:
            if wait:
                server.wait_ready()
            yield server
        finally:
            server.stop()
