import pytest
import torch

from benchmarks.recipes.campaign import Machine
from benchmarks.recipes.data import Source
from tests.recipes.small import documents, write_idx


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """Has `mnist`, and a folder of text."""
    root = tmp_path_factory.mktemp("data")
    write_idx(root / "MNIST" / "raw")
    (root / "texts").mkdir()
    for i, text in enumerate(documents()):
        (root / "texts" / f"{i}.txt").write_text(text)
    return Machine("cpu", Source(root, text_folder=root / "texts"), save_every=2)


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("RGKERNELS_RESULTS", str(tmp_path / "results"))
    return tmp_path / "results"


@pytest.fixture
def one_client(tmp_path, monkeypatch):
    """A process group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()
