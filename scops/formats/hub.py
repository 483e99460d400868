"""Files from the Hugging Face Hub."""

import glob
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from scops.errors import UserError

QUIET_SECONDS = 2


class _LateBar(tqdm):
    """Shows only once a download has taken a while, so that a cached model loads in silence."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": QUIET_SECONDS, "leave": False})

    def refresh(self, *args: Any, **options: Any) -> None:
        if not self.disable and self.format_dict["elapsed"] >= QUIET_SECONDS:
            super().refresh(*args, **options)


def download(repo: str, names: list[str]) -> Path:
    """A folder with those of the files that the repository has. Offline, the cache answers."""
    patterns = [glob.escape(name) for name in names]
    try:
        return Path(
            huggingface_hub.snapshot_download(repo, allow_patterns=patterns, tqdm_class=_LateBar)
        )
    except errors.GatedRepoError:
        raise UserError(
            f"{repo} is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{repo} is neither a local path nor a model on the Hugging Face Hub"
        ) from None
    except (OSError, errors.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{repo} is not a local path, and could not be downloaded: {reason}"
        ) from None
