import pytest
from things import save_vit


@pytest.fixture(scope="session")
def vit_folder(tmp_path_factory):
    return save_vit(tmp_path_factory.mktemp("backbones") / "tiny-vit")
