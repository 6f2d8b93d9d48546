"""Hub ids, against a stand-in for the client's two calls and a real cache folder."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import RepositoryNotFoundError

from tests.checkpoint.stock import build, disturb, edit_tensors, save_step
from tests.support.datafiles import asked, tiny_recipe, write_rows
from vlm.check import check_data
from vlm.checkpoint.blueprint import open_model, resolve_model, sketch_model
from vlm.checkpoint.huggingface import hub
from vlm.config.recipe import Lora, ModelSection
from vlm.errors import HubError, InputError

SECTION = ModelSection(language="owner/model")


class FakeHub:
    def __init__(self, cache):
        self.cache, self.commits, self.downloads, self.failure = cache, {}, [], None

    def push(self, folder):
        self.main = f"{len(self.commits):040x}"
        self.commits[self.main] = folder
        hub._ask_hub.cache_clear()

    def fail(self, error):
        self.failure = error
        hub._ask_hub.cache_clear()

    def model_info(self, name, revision, timeout):
        if self.failure:
            raise self.failure
        commit = self.main if revision == "main" else revision
        files = [path.name for path in self.commits[commit].iterdir()] + ["pytorch_model.bin", "onnx/config.json"]
        return SimpleNamespace(sha=commit, siblings=[SimpleNamespace(rfilename=file) for file in files])

    def hf_hub_download(self, name, file, revision):
        if self.failure:
            raise self.failure
        self.downloads.append(file)
        snapshot = self.cache / "models--owner--model" / "snapshots" / revision
        snapshot.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self.commits[revision] / file, snapshot)


@pytest.fixture
def fake(stock, tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(fake.cache))
    monkeypatch.setattr(hub, "model_info", fake.model_info)
    monkeypatch.setattr(hub, "hf_hub_download", fake.hf_hub_download)
    fake.push(stock("llama"))
    yield fake
    hub._ask_hub.cache_clear()


def test_only_what_is_needed_is_downloaded_and_only_once(fake, stock):
    sketch_model(SECTION)
    assert "config.json" in fake.downloads and "model.safetensors" not in fake.downloads
    resolve_model(SECTION)
    assert sorted(fake.downloads) == sorted(path.name for path in stock("llama").iterdir())


def test_a_check_goes_by_the_names_of_the_files(fake, stock_copy, tmp_path):
    recipe = tiny_recipe(write_rows(tmp_path / "rows.jsonl", [asked("Q")])).replace(model=SECTION)
    assert check_data(recipe).ok and "model.safetensors" not in fake.downloads
    fake.fail(ConnectionError())
    assert check_data(recipe).ok
    fake.fail(None)
    ((pickled := stock_copy("llama")) / "model.safetensors").unlink()
    fake.push(pickled)
    assert "only as a pickle" in check_data(recipe).errors[0]


def test_without_the_hub_its_cache_serves(fake):
    online = resolve_model(SECTION)
    fake.fail(ConnectionError())
    assert resolve_model(SECTION).origin == online.origin


def test_an_unreachable_hub_is_told_from_a_wrong_name(fake):
    fake.fail(RepositoryNotFoundError("404", response=Mock(status_code=404, headers={})))
    with pytest.raises(InputError, match="neither a folder nor a model") as caught:
        resolve_model(SECTION)
    assert not isinstance(caught.value, HubError)

    fake.fail(ConnectionError())
    with pytest.raises(HubError, match="cannot be reached"):
        resolve_model(SECTION)
    fake.fail(None)
    sketch_model(SECTION)  # which leaves a copy without weights
    fake.fail(ConnectionError())
    with pytest.raises(HubError, match="cannot be reached"):
        resolve_model(SECTION)


def test_a_checkpoint_keeps_the_revision_that_it_started_from(fake, stock_copy, tmp_path):
    blueprint, lora = resolve_model(SECTION), Lora(rank=2)
    save_step(tmp_path, 1, disturb(build(blueprint, lora)), blueprint, lora)
    edit_tensors(newer := stock_copy("llama"), lambda tensors: {name: 2 * each for name, each in tensors.items()})
    fake.push(newer)
    shutil.rmtree(fake.cache)

    def norm(each):
        return each.weights["language.norm.weight"].read()

    assert norm(resolve_model(SECTION)).equal(2 * norm(open_model(tmp_path)))
