"""python -m tools.letters FONTS

FONTS has Debian's font packages that `sheets.py` names, each unpacked into a folder of its name.
No page that a benchmark reads is trained on. It takes about ten minutes on one core.
"""

import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from galley.server.documents.pixels import letters
from tools.letters import sheets

SHEETS = 2400
STEPS = 9000
BATCH = 128
_SIDE = letters.SIDE
Patches = NDArray[np.uint8]


def main(fonts: Path) -> None:
    torch.manual_seed(0)
    text, other = _patches(fonts, random.Random(0))
    model = _train(text, other, np.random.default_rng(0))
    np.savez_compressed(letters.WEIGHTS, **_folded(model))


def _patches(fonts: Path, rng: random.Random) -> tuple[Patches, Patches]:
    text, other = [], []
    for index in range(SHEETS):
        sheet = sheets.text(fonts, rng)
        for low, high in ((11, 15), (15, 20), (20, 28)):
            text += _cut(sheets.scanned(sheet, rng.uniform(low, high), rng), 32, rng)
        # Letters that are too small, too large or too blurred to tell anything by.
        if index % 3 == 0:
            other += _cut(sheets.scanned(sheet, rng.uniform(3.5, 6), rng), 6, rng)
            other += _cut(sheets.scanned(sheet, 16, rng, blur=rng.uniform(3, 5)), 6, rng)
            large = sheet.crop((0, 0, 100, 100)).resize(sheet.size)
            other += _cut(sheets.scanned(large, rng.uniform(17, 30), rng), 8, rng)
            other += _cut(sheets.scanned(sheets.marks(rng), rng.uniform(12, 28), rng), 32, rng)
    return np.stack(text), np.stack(other)


def _cut(sheet: Image.Image, count: int, rng: random.Random) -> list[Patches]:
    """Patches from anywhere but the emptiest places."""
    grey = np.asarray(sheet)
    corners = [[rng.randint(0, side - _SIDE) for side in grey.shape] for _ in range(count)]
    patches = [grey[top : top + _SIDE, left : left + _SIDE].copy() for top, left in corners]
    spreads = np.std(patches, (1, 2))
    least = 0.55 * spreads.max()
    return [patch for patch, spread in zip(patches, spreads, strict=True) if spread >= least]


def _train(text: Patches, other: Patches, rng: np.random.Generator) -> Any:
    layers: list[Any] = []
    before = 1
    for channels, kernel, stride in letters.LAYERS:
        layers.append(torch.nn.Conv2d(before, channels, kernel, stride, bias=False))
        layers += [torch.nn.BatchNorm2d(channels), torch.nn.ReLU(inplace=True)]
        before = channels
    head = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(before, 9)]
    model = torch.nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.03, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, STEPS, pct_start=0.1)
    right = 0.0
    for step in range(STEPS):
        patches, classes = _batch(text, other, rng)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(patches.contiguous(memory_format=torch.channels_last))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), classes).backward()
        optimiser.step()
        schedule.step()
        right += (logits.argmax(1) == classes).float().mean().item()
        if step % 500 == 499:
            print(f"step {step + 1}: {right / 500:.1%} of patches right", flush=True)
            right = 0.0
    return model.eval()


def _batch(text: Patches, other: Patches, rng: np.random.Generator) -> tuple[Any, Any]:
    """Each of the eight ways to lay a patch down, for text and for what is none."""
    each, patches, classes = BATCH // 8, [], []
    for way in range(8):
        chosen = np.concatenate([rng.choice(text, each - 2), rng.choice(other, 2)])
        patches.append(np.rot90(chosen[..., ::-1] if way >= 4 else chosen, way, (1, 2)))
        classes += [way] * (each - 2) + [letters.NO_TEXT] * 2
    values = letters.standardised(np.concatenate(patches))
    return torch.from_numpy(values)[:, None], torch.tensor(classes)


def _folded(model: Any) -> dict[str, Any]:
    """The weights as `letters.classify` takes them, with each norm folded into its layer."""
    tensors = {"kernel": model[-1].weight.T, "bias": model[-1].bias}
    for index in range(len(letters.LAYERS)):
        layer = torch.nn.utils.fuse_conv_bn_eval(model[3 * index], model[3 * index + 1])
        tensors[f"kernel{index}"] = layer.weight.permute(2, 3, 1, 0).flatten(0, 2)
        tensors[f"bias{index}"] = layer.bias
    return {name: tensor.detach().half().numpy() for name, tensor in tensors.items()}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
