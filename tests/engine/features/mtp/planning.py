"""What `galley serve` decides about a checkpoint, up to the point where vLLM builds its config."""

import os
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from galley.server.cli.serve import make_parser
from galley.server.core.settings import Settings
from galley.server.engine.base import speculation
from galley.server.engine.startup import plan


def decide(folder, *flags, runner="V2"):
    """`runner` stands for the device: a GPU gets vLLM's V2 runner, and a CPU V1."""
    parser = make_parser()
    ours, words = parser.parse_known_args([str(folder), *flags])
    with (
        mock.patch.dict(os.environ, VLLM_USE_V2_MODEL_RUNNER="1" if runner == "V2" else "0"),
        mock.patch.object(speculation, "HAS_TRITON", runner == "V2"),
        mock.patch.multiple(plan, enter=mock.DEFAULT, _settle_parsers=mock.DEFAULT),
    ):
        return plan.make_launch(words, parser, Settings.from_args(ours))


def write_header(path, names):
    """A safetensors file of empty tensors: only their names can be read from it."""
    save_file({name: np.empty(0) for name in names}, path)
