import itertools
import logging
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.engine.output_processor import OutputProcessor

from galley.server.core.errors import StartupError
from galley.server.core.vllm_text import vllm_text
from galley.server.engine.base import speculation
from galley.server.engine.base.feature import Feature, Options
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import conflicts, lengths, monitor, v1
from galley.server.engine.features.drafts.steps import StepLedger

# vLLM's own sizes end here. Without drafts, so do its steps that only decode.
_VLLM_WIDEST_GRAPH = 512
# 256 requests at a length of 7.
_WIDEST_GRAPH = 2048

# What vLLM warns of is true of its own drafters, and the operator has chosen none.
_FALSE_ALARMS = (
    vllm_text("vllm.config.speculative", "Using a custom class-based proposer backend"),
    vllm_text("vllm.config.vllm", "max_num_scheduled_tokens is set to"),
    vllm_text("vllm.config.vllm", "Async scheduling not supported with"),
)


class LookupDrafts(Feature):
    def configure(self, launch: Launch) -> None:
        asked = launch.settings.drafts
        if asked == "off":
            launch.note("drafts", "off", "--drafts off")
        elif launch.operator_speculates:
            launch.note("drafts", "off", "--speculative-config says how to draft")
        elif asked == "auto" and launch.recipe.ocr is None:
            launch.decisions["drafts"] = ("off", "not an OCR model; --drafts on turns them on")
        elif conflict := _conflict(launch):
            if asked == "on":
                raise StartupError(
                    f"--drafts on cannot be used with {launch.args.model}: {conflict}. "
                    "Fix that, or leave the flag out."
                )
            launch.note("drafts", "off", conflict)
        else:
            _enable(launch, self.name, "--drafts on" if asked == "on" else "this is an OCR model")

    def check_config(self, launch: Launch, config: Any) -> None:
        if (
            self.name in launch.plugins
            and launch.plugins[self.name]["v2"] != config.use_v2_model_runner
        ):
            raise StartupError(
                "These flags change vLLM's model runner, for which look-up drafts were not set "
                "up. Start with --drafts off."
            )

    def install(self, options: Options) -> None:
        ledger = StepLedger if options["v2"] else v1.RequestLedger
        ledger(longest=options["longest"], with_mtp=options["with_mtp"]).install()
        wrap(OutputProcessor, "process_outputs", monitor.record)
        for name in () if options["with_mtp"] else ("vllm.config.speculative", "vllm.config.vllm"):
            logging.getLogger(name).addFilter(lambda r: not str(r.msg).startswith(_FALSE_ALARMS))

    def install_worker(self, options: Options) -> None:
        from . import graphs, v1_verify, v2

        if not options["v2"]:
            v1_verify.Verifier().install()
            return
        v2.Worker(with_mtp=options["with_mtp"]).install()
        if not options["with_mtp"]:
            graphs.install()

    def report(self, worker: Any, options: Options) -> dict[str, Any]:
        if not options["v2"]:
            return {"runner": "v1"}
        widths = (
            graph.uniform_token_count for graph in worker.model_runner.cudagraph_manager.graphs
        )
        return {"runner": "v2", "lengths_in_graphs": sorted({each - 1 for each in widths if each})}

    def expected_calls(self, worker: Any) -> list[Any]:
        if not worker.vllm_config.use_v2_model_runner:
            return [v1.RequestLedger.update_draft_token_ids]
        from . import v2

        return [StepLedger.update_from_output, v2.Worker.init_speculator, v2.Worker.add_requests]


def _enable(launch: Launch, name: str, origin: str) -> None:
    with_mtp, v2 = bool(launch.args.speculative_config), speculation.v2_runner()
    if not with_mtp:
        method = {"method": "ngram_gpu"} if v2 else {"method": "custom_class", "model": v1.PROPOSER}
        config = {**method, "num_speculative_tokens": lengths.LONGEST}
        launch.set("speculative_config", config, "Galley's look-up takes this drafter's place")
        speculation.support(launch)
        if not current_platform.is_cpu():
            _widen_graphs(launch)
    longest = launch.args.speculative_config["num_speculative_tokens"]
    launch.enable(name, v2=v2, with_mtp=with_mtp, longest=longest)
    launch.note("drafts", "on", origin)


def _conflict(launch: Launch) -> str | None:
    alone = () if launch.args.speculative_config else conflicts.without_mtp(launch)
    return next(itertools.chain(conflicts.with_any_lookup(launch), alone), None)


def _widen_graphs(launch: Launch) -> None:
    """vLLM's sizes, and then coarse ones for steps with drafts, unless the operator chose any."""
    args = launch.args
    for owner in (args, args.compilation_config):
        if owner.cudagraph_capture_sizes or owner.max_cudagraph_capture_size:
            return
    most = (args.max_num_seqs or _WIDEST_GRAPH) * (lengths.LONGEST + 1)
    if most > _VLLM_WIDEST_GRAPH and not args.enforce_eager:
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, _VLLM_WIDEST_GRAPH, 16)]
        sizes += range(_VLLM_WIDEST_GRAPH, min(most + 127, _WIDEST_GRAPH) + 1, 128)
        launch.set("cudagraph_capture_sizes", sizes, "steps that verify drafts are wider")
