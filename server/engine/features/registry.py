"""Every feature, in the order in which their hooks run."""

from galley.server.engine.base.feature import Feature
from galley.server.engine.features.anchored.feature import AnchoredWindow
from galley.server.engine.features.blocker.feature import NgramBlocking
from galley.server.engine.features.cpu.feature import Cpu
from galley.server.engine.features.deepseek_ocr.feature import DeepseekOcrModes
from galley.server.engine.features.drafts.feature import LookupDrafts
from galley.server.engine.features.experts.feature import TunedExperts
from galley.server.engine.features.grammars.feature import Grammars
from galley.server.engine.features.heartbeat.feature import Heartbeat
from galley.server.engine.features.image_limit.feature import ImageLimit
from galley.server.engine.features.keypool.feature import KeyPool
from galley.server.engine.features.mtp.feature import Mtp
from galley.server.engine.features.phases.feature import Phases
from galley.server.engine.features.sampling.feature import Sampling
from galley.server.engine.features.shortcuts.feature import Shortcuts
from galley.server.engine.features.yielding.feature import Yielding

FEATURES: tuple[Feature, ...] = (
    Cpu(),
    ImageLimit(),
    AnchoredWindow(),
    DeepseekOcrModes(),  # after the window, which limits its graphs
    NgramBlocking(),
    Mtp(),  # after the window and the blocker, which can rule it out
    KeyPool(),  # after MTP, whose drafts need a fix from it
    TunedExperts(),
    Grammars(),
    LookupDrafts(),  # after MTP, which it joins, and around the grammars, which check its drafts
    Sampling(),
    Shortcuts(),
    Yielding(),
    Heartbeat(),
    Phases(),
)
