"""Runs `galley serve`, or stock vLLM, as a child process for tests and benchmarks."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
GALLEY = (sys.executable, "-m", "galley.server.cli.main", "serve")
# The `vllm` command of the CPU build does not start; this is the code behind it.
STOCK = (
    sys.executable,
    "-c",
    "from vllm.entrypoints.cli.serve import *\n"
    "from vllm.entrypoints.serve.utils.api_utils import cli_env_setup\n"
    "cli_env_setup()\n"
    "args = make_arg_parser(FlexibleArgumentParser()).parse_args()\n"
    "validate_parsed_serve_args(args)\n"
    "ServeSubcommand.cmd(args)",
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition):
    """The deadline only ends a failing test; benchmarks/stress.py times these things."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    def __init__(self, process, port, log_path, api_key):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = log_path
        self.api_key = api_key
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=600, trust_env=False)

    @functools.cached_property
    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key or "-", max_retries=0)

    @functools.cached_property
    def model(self):
        return self.http.get("/v1/models").json()["data"][0]["id"]

    def log(self):
        return self.log_path.read_text(errors="replace")

    def metric(self, name, **labels):
        """The sum of the samples of `name` that carry these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def engine_cores(self):
        """The processes that a core forks for grammars have its name too."""
        named = [process for process in self.descendants() if "EngineCor" in process.name()]
        return [process for process in named if process.parent() not in named]

    def frontend(self):
        """The API process: under Galley, the child of a small supervisor."""
        root = psutil.Process(self.process.pid)
        apart = [child for child in root.children() if os.getpgid(child.pid) == child.pid]
        return apart[0] if apart else root

    def wait_ready(self, timeout=900):
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health", timeout=5).status_code == 200:
                    return
            time.sleep(0.3)
        raise RuntimeError(f"the server did not become ready:\n{self.log()[-8000:]}")

    def stop(self):
        self.http.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.terminate()
            self.process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def run(command, port, *, env=None, wait=True, api_key=None, log=None, cwd=None):
    """Run any server command that listens on `port`. `log` keeps its output in that file."""
    # With the interpreter on, vLLM would take Triton for usable and pick its GPU runner.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    defaults = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"}
    defaults["GALLEY_VERBOSE"] = "1"
    if "--enforce-eager" in command and STOCK[2] in command:
        # Otherwise the first request for logprobs compiles for most of a minute.
        defaults["TORCH_COMPILE_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        log_path = Path(log or Path(scratch, "server.log"))
        variables = defaults | inherited | {"XDG_STATE_HOME": scratch} | (env or {})
        with log_path.open("wb") as output:
            process = subprocess.Popen(
                [str(word) for word in command],
                env={name: value for name, value in variables.items() if value is not None},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        server = Server(process, port, log_path, api_key)
        try:
            if wait:
                server.wait_ready()
            yield server
        finally:
            server.stop()


def serve(model, *flags, **options):
    """`galley serve MODEL FLAGS`. With wait=False, call `wait_ready()` yourself."""
    port = free_port()
    return run([*GALLEY, model, *flags, "--port", port], port, **options)


def stock(model, *flags, **options):
    """`vllm serve MODEL FLAGS`."""
    port = free_port()
    return run([*STOCK, model, *flags, "--host", "127.0.0.1", "--port", port], port, **options)
