from typing import Any

from vllm.config import CompilationMode
from vllm.platforms import current_platform
from vllm.v1.executor import Executor

from galley.server.core import cues
from galley.server.engine.base.feature import Feature, Options
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.patching import wrap


class Phases(Feature):
    for_any_model = True

    def configure(self, launch: Launch) -> None:
        launch.enable(self.name)

    def install(self, options: Options) -> None:
        wrap(Executor, "__init__", _load)
        wrap(Executor, "determine_available_memory", _profile)
        wrap(Executor, "compile_or_warm_up_model", _capture)


def _load(stock: Any, *args: Any, **keywords: Any) -> None:
    cues.send("phase", "Loading the weights")
    stock(*args, **keywords)


def _profile(stock: Any, executor: Any) -> Any:
    """The model compiles in its first run, which is the one that measures the memory."""
    if executor.vllm_config.compilation_config.mode != CompilationMode.NONE:
        cues.send("phase", "Compiling the model, which is slow only the first time")
    elif not current_platform.is_cpu():
        cues.send("phase", "Measuring the memory")
    return stock(executor)


def _capture(stock: Any, executor: Any) -> Any:
    if not current_platform.is_cpu():
        graphs = "" if executor.model_config.enforce_eager else " and capturing graphs"
        cues.send("phase", f"Compiling kernels{graphs}")
    return stock(executor)
