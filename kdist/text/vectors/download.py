"""Fetching published files. The clients are imported on use: a cached run needs neither."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def resolve_commit(repository: str) -> str:
    """Return the commit of a repository's main branch, from the hub client's cache if possible."""
    from huggingface_hub import errors, resolve_revision

    with suppress(errors.RevisionResolutionError):
        return resolve_revision(repository, local_files_only=True).resolved
    with _report_download_error(f"Hugging Face's {repository}"):
        return resolve_revision(repository).resolved


def download_from_hub(repository: str, file: str, revision: str | None = None) -> Path:
    """Download a file of a Hugging Face repository, unless the hub client has cached it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(path := try_to_load_from_cache(repository, file, revision=revision), str):
        return Path(path)
    with _report_download_error(f"{file} from Hugging Face's {repository}"):
        return Path(hf_hub_download(repository, file, revision=revision))


def download_first_from_hub(repository: str, files: list[str], revision: str) -> Path | None:
    """Return the first of `files` that a repository has. A cached one needs no network."""
    from huggingface_hub import model_info, try_to_load_from_cache

    for file in files:
        if isinstance(path := try_to_load_from_cache(repository, file, revision=revision), str):
            return Path(path)
    with _report_download_error(f"Hugging Face's {repository}"):
        siblings = model_info(repository, revision=revision).siblings or ()
    available = {sibling.rfilename for sibling in siblings}
    return next(
        (download_from_hub(repository, file, revision) for file in files if file in available), None
    )


def download_from_url(url: str, checksum: str, directory: Path) -> Path:
    """The file at `url`, verified, in `directory`."""
    import pooch

    with _report_download_error(url):
        return Path(pooch.retrieve(url, checksum, path=directory, progressbar=sys.stderr.isatty()))


@contextmanager
def _report_download_error(resource: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the clients' errors have no narrower base in common
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"could not download {resource} ({reason}). Without a network, pass a GloVe, "
            "word2vec or fastText file: --vectors FILE, or vectors=FILE in Python"
        ) from error
