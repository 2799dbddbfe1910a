"""Type aliases."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Json = dict[str, Any]
# A reply that is sent in pieces.
Events = AsyncGenerator[bytes, None]
# [height, width, 3], or one channel for a grey picture.
Pixels: TypeAlias = "NDArray[np.uint8]"
