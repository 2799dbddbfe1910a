import base64
import io

import pytest
from PIL import Image

from galley.server.documents import jobs
from galley.server.documents.geometry import Box
from galley.server.documents.sizing import Sizing


@pytest.mark.parametrize(
    ("sizing", "size", "expected"),
    [
        (Sizing(), (1700, 2200), (1700, 2200)),
        (Sizing(longest_side=1288), (1700, 2200), (995, 1288)),
        (Sizing(longest_side=1288), (644, 500), (1288, 1000)),
        (Sizing(longest_side=1288), (90_000, 2), (1288, 1)),
        (Sizing(min_side=1536), (768, 1000), (1536, 2000)),
        (Sizing(min_side=1536), (1632, 2112), (1632, 2112)),
        (Sizing(min_side=1536), (900, 40), (2700, 120)),
        (Sizing(min_side=1536, max_pixels=4_000_000), (1000, 4000), (1000, 4000)),
    ],
)
def test_the_size_that_a_model_gets(sizing, size, expected):
    assert sizing.of(size) == expected


def test_the_page_keeps_its_own_size_and_only_the_model_gets_another(tmp_path):
    def size(url):
        return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size

    Image.linear_gradient("L").resize((800, 400)).convert("RGB").save(path := tmp_path / "a.png")
    page = jobs.PageRef(path, 0, 144, 10**7, Sizing(longest_side=200))
    geometry, url = jobs.prepare(page, False).geometry, jobs.render(page, 10**7)

    assert (geometry.size, size(url)) == ((800, 400), (200, 100))
    assert size(*jobs.crop(page, [Box(0, 0, 600, 300)])) == (600, 300)
