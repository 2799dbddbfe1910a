import pytest

from tests import shapes


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """A checkpoint with one token a byte, and no tool format."""
    return shapes.write("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=4096)
