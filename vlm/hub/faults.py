"""What went wrong with the hub, in words."""

import errno
from collections.abc import Iterator

from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RevisionNotFoundError,
)

from vlm.errors import HubError, InputError


def hub_fault(name: str, error: BaseException) -> InputError | None:
    """What the hub answered, if that is behind the error. A HubError may pass; any other needs the user."""
    answers = (each for each in _causes(error) if isinstance(each, HfHubHTTPError))
    if (answer := next((each for each in answers if not isinstance(each, EntryNotFoundError)), None)) is None:
        return None
    status = answer.response.status_code
    if isinstance(answer, GatedRepoError):
        remedy = "run `hf auth login`" if status == 401 else "wait until your account is granted access"
        return InputError(f"{name} is gated (HTTP {status}). Accept its terms on its page of the hub, and {remedy}.")
    if isinstance(answer, RevisionNotFoundError):
        return InputError(f"{name} has no such revision. Check what follows the @.")
    if status == 429:
        return HubError(
            f"The hub refused {name} because of too many requests (HTTP 429). "
            "Wait a few minutes for the rate limit, or run `hf auth login` for a higher one."
        )
    if status == 403:
        return InputError(
            f"The hub denies access to {name} (HTTP 403). If it is gated, accept its terms on its page of the hub. "
            "Then run `hf auth login` with a token for it."
        )
    if status in (401, 404):
        return InputError(
            f"{name} is neither a folder nor a repository that the hub shows you (HTTP {status}). "
            "Check the spelling, and for a private one run `hf auth login`."
        )
    kind = "a server error" if status >= 500 else "an error"
    return HubError(f"The hub failed with {kind} (HTTP {status}) when asked for {name}. Try again later.")


def transfer_fault(name: str, error: Exception) -> InputError:
    """Any error of the hub's client, which has other kinds for the network in each version."""
    if (fault := hub_fault(name, error)) is not None:
        return fault
    if isinstance(error, HFValidationError):
        return InputError(f"{name} is neither a folder nor a name that the hub could have. Check the spelling.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        remedy = "Make room, or set HF_HOME to another folder."
        return InputError(f"{name} cannot be written to {constants.HF_HUB_CACHE} ({error.strerror}). {remedy}")
    if constants.HF_HUB_OFFLINE:
        return HubError(
            f"{name} is not a folder, the hub cannot be reached while HF_HUB_OFFLINE is set, and its cache has no "
            "whole copy. Unset that, or name a local folder."
        )
    cause = str([*_causes(error)][-1]).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return HubError(f"The hub cannot be reached for {name} ({cause}). Connect to the network, or name a local folder.")


def is_network_error(error: BaseException) -> bool:
    """By name, since the hub's client is built on httpx or on httpx2, depending on its version."""
    return any(kind.__name__ == "TransportError" for kind in type(error).__mro__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
