from pathlib import Path

from vllm.platforms import current_platform

from galley.server.engine.base.feature import Feature
from galley.server.engine.base.launch import Launch

# vLLM picks a file by the layer's shape and the GPU's name, and else looks among its own.
TUNED = Path(__file__).parent / "tuned"


class TunedExperts(Feature):
    def configure(self, launch: Launch) -> None:
        routed = launch.checkpoint.text_config.get("n_routed_experts")
        if launch.settings.kernels and current_platform.is_cuda() and routed:
            launch.environment("VLLM_TUNED_CONFIG_FOLDER", str(TUNED), "Galley's tuning")
