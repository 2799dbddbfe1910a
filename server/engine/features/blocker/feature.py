import dataclasses
from typing import Any

from galley.recipes import Blocker
from galley.recipes.extras import BLOCKER_KEYS
from galley.server.core.errors import StartupError, invalid
from galley.server.engine.base.feature import Feature, Options, enabled
from galley.server.engine.base.launch import Launch
from galley.server.engine.features.blocker import PROCESSOR
from galley.server.engine.features.blocker.request import DEFAULT_WINDOW, RuleError, read_rule

# vLLM's own blocker. It takes the same request keys, but does not load on a GPU's default runner.
VLLM_PROCESSORS = (
    "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor",
    "vllm.model_executor.models.unlimited_ocr:NGramPerReqLogitsProcessor",
)


class NgramBlocking(Feature):
    def configure(self, launch: Launch) -> None:
        named = launch.args.logits_processors or []
        others = [name for name in named if name != PROCESSOR and name not in VLLM_PROCESSORS]
        if len(others) < len(named):
            origin = "Galley's blocker replaces the one in --logits-processors"
        elif launch.recipe.blocker is not None:
            origin = "the recipe's blocker"
        else:
            return
        launch.set("logits_processors", [*others, PROCESSOR], origin)
        launch.enable(self.name)
        if launch.recipe.blocker is None:
            # As with vLLM's: off until a request gives an ngram_size.
            on_request = Blocker(0, DEFAULT_WINDOW, DEFAULT_WINDOW, ())
            launch.recipe = dataclasses.replace(launch.recipe, blocker=on_request)

    def check_config(self, launch: Launch, config: Any) -> None:
        if self.name not in launch.plugins:
            return
        others = config.speculative_config is not None and "drafts" not in launch.plugins
        if others and not config.use_v2_model_runner:
            raise StartupError(
                "The n-gram blocker cannot run together with speculative decoding on vLLM's V1 "
                "model runner, which is the one in use here (a CPU, VLLM_USE_V2_MODEL_RUNNER=0, or "
                "a speculative method that V2 lacks). Use --mtp off and no --speculative-config, "
                "or leave the blocker out of the recipe and of --logits-processors."
            )
        if config.model_config.return_sampling_mask:
            raise StartupError(
                "vLLM cannot return sampling masks from a model with a logits processor, and the "
                "n-gram blocker is one. Drop --return-sampling-mask, or the recipe's blocker."
            )

    def check_request(self, launch: Launch, params: Any) -> None:
        """The recipe has checked these values too, but a bad one would crash a worker."""
        given = params.extra_args or {}
        keys = [key for key in BLOCKER_KEYS if given.get(key) is not None]
        if keys and given.get("ngram_size") != 0 and self.name not in launch.plugins:
            raise invalid(
                "This server has not loaded the n-gram blocker. Leave its keys out of vllm_xargs, "
                "or start the server with a recipe that has a `blocker`.",
                param=f"vllm_xargs.{keys[0]}",
                code="unsupported_parameter",
            )
        try:
            read_rule(given, launch.recipe.vocab_size)
        except RuleError as error:
            raise invalid(str(error), param=f"vllm_xargs.{error.key}") from None

    def install_worker(self, options: Options) -> None:
        from . import v1, v2

        v2.install()
        if "drafts" in enabled():
            v1.install()

    def expected_calls(self, worker: Any) -> list[Any]:
        from . import v2

        return [v2.ban_without_a_copy] if worker.vllm_config.use_v2_model_runner else []

    def report(self, worker: Any, options: Options) -> dict[str, Any]:
        from .processors import report

        return report(worker)
