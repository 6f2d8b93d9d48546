"""A model's files, in a folder of the user's or in the hub's cache."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError

from vlm.checkpoint.lazy import Weights
from vlm.checkpoint.tensor_files import INDEX_FILE, SINGLE_FILE, read_json, read_tensors
from vlm.console import log, warn_once
from vlm.errors import HubError, InputError
from vlm.files import user_path, write_text

HUB_ID = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
COMMIT = re.compile(r"[0-9a-f]{40}")
SETTINGS = re.compile(
    r"(\w*config|chat_template|tokenizer|special_tokens_map|added_tokens|vocab|model\.safetensors\.index)\.json"
    r"|chat_template\.jinja|(merges|vocab)\.txt|[^/]+\.model"
)
ADAPTER_CONFIG = "adapter_config.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
PATIENCE, PATIENCE_WITH_A_COPY = 20, 3  # seconds for the hub to answer


@dataclass(frozen=True)
class Repository:
    """A folder as transformers writes one. A hub model's weights are downloaded when `tensors` is first read."""

    name: str  # a hub id, or an absolute path
    folder: Path
    files: frozenset[str]
    revision: str | None = None  # the commit of a hub model

    @cached_property
    def config(self) -> dict[str, Any]:
        if ADAPTER_CONFIG in self.files and "config.json" not in self.files:
            raise _only_an_adapter(self.name)
        if "config.json" not in self.files:
            raise InputError(f"{self.name} has no config.json. Name a run, a checkpoint or a transformers model.")
        return self.optional("config.json")

    def optional(self, file: str) -> dict[str, Any]:
        return read_json(self.folder / file) if file in self.files else {}

    @cached_property
    def tensors(self) -> Weights:
        files = self.weight_files
        if self.revision is not None:
            _download(self.name, self.revision, files)
        if missing := [file for file in files if not (self.folder / file).is_file()]:
            raise InputError(f"{self.name} lacks {missing[0]}, which {INDEX_FILE} lists. Copy or download it again.")
        return {name: tensor for file in files for name, tensor in read_tensors(self.folder / file)[0].items()}

    @property
    def weight_files(self) -> list[str]:
        # Not an error: many repositories hold merged weights beside the adapter, and nothing tells them from a base.
        if ADAPTER_CONFIG in self.files and self.files & {SINGLE_FILE, INDEX_FILE}:
            warn_once(
                f"{self.name} also holds a peft adapter, which is not applied. If the weights beside it do not "
                "include it yet, merge it with peft's merge_and_unload, save that to a new folder, and name that."
            )
        if SINGLE_FILE in self.files:
            return [SINGLE_FILE]
        if weight_map := self.optional(INDEX_FILE).get("weight_map"):
            return sorted(set(weight_map.values()))
        has_base = any(file.startswith("pytorch_model") for file in self.files)
        if not has_base and any(file.startswith("adapter_model.") for file in self.files):
            raise _only_an_adapter(self.name)
        if pickles := sorted(file for file in self.files if file.endswith(PICKLES)):
            raise InputError(
                f"{self.name} has its weights only as a pickle ({pickles[0]}), which can run code and is never read. "
                "If you trust it, load it with transformers and call save_pretrained, which writes safetensors."
            )
        if self.revision is not None and _ask_hub(self.name, self.revision) is None:
            raise _unreachable(self.name)
        raise InputError(f"{self.name} has no {SINGLE_FILE}. Name a model that has its weights as safetensors.")


def open_repository(name: str) -> Repository:
    """Opens a folder, or a hub id with an optional `@revision`, and fetches its settings and tokenizer."""
    path = user_path(name)
    if path.is_dir():
        return Repository(str(path.absolute()), path.absolute(), _files_in(path))
    if path.exists():
        raise InputError(f"{name} is a file. Name the model's folder.")
    if (parts := HUB_ID.fullmatch(name)) is None:
        raise InputError(f"The folder {name} does not exist. Name a folder, or a hub id such as owner/model.")

    repository, revision = parts["repository"], parts["revision"] or "main"
    cached = _cached_snapshot(repository, revision)
    # A commit never changes, so a complete copy of one needs no network.
    pinned = cached is not None and COMMIT.fullmatch(revision) and _files_in(cached) & {SINGLE_FILE, INDEX_FILE}
    if not pinned and (answer := _ask_hub(repository, revision)):
        commit, files = answer
        fetched = _download(repository, commit, sorted(filter(SETTINGS.fullmatch, files)))
        if not fetched:
            raise InputError(f"{repository} has no config.json. Name a model in the format of transformers.")
        _remember(fetched[0].parent, revision)
        return Repository(repository, fetched[0].parent, files, commit)
    if cached is None:
        raise _unreachable(name)
    if not pinned and not constants.HF_HUB_OFFLINE:
        warn_once(f"The hub cannot be reached, so the copy of {repository} in its cache is used.")
    return Repository(repository, cached, _files_in(cached), cached.name)


@cache
def _ask_hub(repository: str, revision: str) -> tuple[str, frozenset[str]] | None:
    """The revision's commit and files, or None when the hub does not answer."""
    has_copy = _cached_snapshot(repository, revision) is not None
    try:
        info = model_info(repository, revision=revision, timeout=PATIENCE_WITH_A_COPY if has_copy else PATIENCE)
    except RevisionNotFoundError:
        raise InputError(f"{repository} has no revision {revision}. Check what follows the @.") from None
    except Exception as error:  # each version of the client has its own network errors
        if _is_refusal(error) and not has_copy:
            raise InputError(
                f"{repository} is neither a folder nor a model that the hub shows you. "
                "Check the spelling, and for a private model run `hf auth login`."
            ) from None
        return None
    return str(info.sha), frozenset(sibling.rfilename for sibling in info.siblings or ())


def _download(repository: str, commit: str, files: list[str]) -> list[Path]:
    paths = []
    for file in files:
        if not isinstance(path := try_to_load_from_cache(repository, file, revision=commit), str):
            if file.endswith(".safetensors"):
                log.info(f"Downloading {file} of {repository}")
            try:
                path = hf_hub_download(repository, file, revision=commit)
            except GatedRepoError:
                raise InputError(f"{repository} is gated. Accept its terms, then run `hf auth login`.") from None
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                raise HubError(f"{file} of {repository} cannot be downloaded: {cause} Try again.") from None
        paths.append(Path(path))
    return paths


def _remember(snapshot: Path, revision: str) -> None:
    """Notes which commit a branch was at. The client leaves that out when it is asked for a commit's files."""
    reference = snapshot.parents[1] / "refs" / revision
    if revision != snapshot.name and not (reference.is_file() and reference.read_text() == snapshot.name):
        with suppress(OSError):  # a shared cache may be read-only
            write_text(reference, snapshot.name)


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    for file in ("config.json", "tokenizer_config.json"):
        with suppress(ValueError):  # not a name that the hub could have
            if isinstance(path := try_to_load_from_cache(repository, file, revision=revision), str):
                return Path(path).parent
    return None


def _files_in(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in folder.iterdir() if path.is_file())


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (401, 403, 404)
    return isinstance(error, HFValidationError)


def _only_an_adapter(name: str) -> InputError:
    return InputError(f"{name} is a peft adapter. Merge it into its base model with peft, and name that.")


def _unreachable(name: str) -> HubError:
    return HubError(
        f"{name} is not a folder, the hub cannot be reached, and its cache has no whole copy. "
        "Connect to the network (and unset HF_HUB_OFFLINE), or name a local folder."
    )
