"""Makes a module of ours a vLLM plugin for one server, without installing it."""

import os
from pathlib import Path

from support import ROOT


def environment(folder: Path, module: str) -> dict[str, str]:
    """The variables under which a server calls `module.register`. Its metadata goes in `folder`."""
    name = module.replace(".", "_")
    info = folder / f"{name}-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{name} = {module}:register\n")
    paths = (folder, ROOT, os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
