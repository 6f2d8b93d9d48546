"""Real models from the hub, for tests that can do without them only when the hub cannot be reached."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

# By name, since the hub's client takes them from httpx in some versions and from httpx2 in others.
NETWORK_ERRORS = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"}


def download_or_skip(name):
    try:
        patterns = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        if not is_unreachable(error):
            raise
        pytest.skip(f"the hub cannot be reached for {name}: {error}")


def shallow_copy(original, folder, **layers):
    """A published model's files, with only the first layers of some parts: `vision_config=2`."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(original)
    for part, count in layers.items():
        getattr(config, part).num_hidden_layers = count
    AutoModelForImageTextToText.from_pretrained(original, config=config).save_pretrained(folder)
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    values = json.loads((folder / "config.json").read_text())
    for part, count in layers.items():
        values[part]["num_hidden_layers"] = count
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def is_unreachable(error):
    """The client reports most faults as a miss in its cache, so the cause decides."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    if isinstance(error, OfflineModeIsEnabled) or NETWORK_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
        return True
    return error.__cause__ is not None and is_unreachable(error.__cause__)
