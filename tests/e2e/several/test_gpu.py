"""Three models with random weights divide one GPU."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from support import shapes
from support.serving import serve

pytestmark = pytest.mark.gpu

# For them all, so that other tests can use the GPU meanwhile.
UTILIZATION = 0.3


def test_models_divide_a_gpu_and_one_comes_back_into_its_share(tmp_path):
    small = str(shapes.write("llama", tmp_path / "small"))
    large = str(shapes.write("llama-1b", tmp_path / "large"))
    models = [{"model": large, "served-model-name": "large"}]
    models += [{"model": small, "served-model-name": "small"}]
    models += [{"model": small, "served-model-name": "fixed", "kv-cache-memory-bytes": 1 << 28}]
    (config := tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": models}))
    flags = ["--load-format", "dummy", "--enforce-eager", "--max-model-len", 2048]
    flags += ["--max-num-seqs", 8, "--gpu-memory-utilization", UTILIZATION]
    log = Path(os.environ.get("SERVER_LOGS", tmp_path), "several.log")

    with serve("--config", config, *flags, log=log) as server:

        def generate(model):
            options = {"max_tokens": 16, "extra_body": {"ignore_eos": True}}
            reply = server.client.completions.create(model=model, prompt="Hi", **options)
            return reply.usage.completion_tokens

        def share(model):
            values = server.http.get("/v1/recipe", params={"model": model}).json()["values"]
            return next(v["value"] for v in values if v["key"] == "engine.gpu_memory_utilization")

        names = ["large", "small", "fixed"]
        shares = [share(name) for name in names]
        assert shares == sorted(shares, reverse=True)
        assert UTILIZATION - 0.07 < sum(shares) < UTILIZATION
        with ThreadPoolExecutor(12) as pool:
            assert set(pool.map(generate, 8 * names)) == {16}

        # The supervisor of the second model has its socket on its command line.
        cores = server.engine_cores()
        (core,) = (c for c in cores if any("/1.sock" in " ".join(p.cmdline()) for p in c.parents()))
        core.kill()
        deadline = time.monotonic() + 400
        while not (
            server.metric("galley_model_restarts_total")
            and server.http.get("/health/models").is_success
        ):
            assert generate("large") == 16
            assert time.monotonic() < deadline
        assert (generate("small"), share("small")) == (16, shares[1])
