"""Sending a model to the Hugging Face Hub, and proposing safe copies of a repository's pickles."""

import glob
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from pretrainer.conversion.convert import convert
from pretrainer.core.console import notice
from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.core.files import PARTIAL, cache_folder, user_path
from pretrainer.hf.locate import fetch_model
from pretrainer.hf.preprocessing import NESTED
from pretrainer.hf.saved import find_model
from pretrainer.hf.stamp import STAMP
from pretrainer.tokenization.tokenizer import MEDIA_FILES, TARGET, TEMPLATE

PICKLES = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.pickle"]
# An earlier upload's weights would be loaded instead of ours, or beside them.
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*"]
ADAPTER = ["adapter_config.json", "adapter_model.*"]
# These would overrule the files that we write, or be read where we write none.
SETTINGS = ["special_tokens_map.json", "added_tokens.json", "generation_config.json", TEMPLATE]
SETTINGS += [NESTED, *MEDIA_FILES, f"{TARGET}tokenizer.json"]
_PROPOSAL = (
    "Loading a pickle can run any code. This replaces each one with its contents in safetensors "
    "and JSON, which `pretrainer convert` read without executing anything."
)


@contextmanager
def _reaching(repo: str) -> Iterator[None]:
    try:
        yield
    except PretrainerError:
        raise
    except errors.HFValidationError:
        raise UserError(
            f"{repo} cannot name a repository. Write OWNER/NAME, in letters, digits, `-`, `_` and "
            "`.`."
        ) from None
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError):
            raise UserError(
                f"The Hub refuses to write to {repo}: {first_line(error)}. Check the name, and log "
                "in with a token that may write there: `hf auth login`, or HF_TOKEN."
            ) from None
        raise PretrainerError(
            f"The upload to {repo} failed: {first_line(error)}. Nothing here is lost; run "
            "`pretrainer push` again once the Hub can be reached."
        ) from None


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=cache_folder("uploads")) as folder:
        yield Path(folder) / "model"


@contextmanager
def _exported(name: str, trust_remote_code: bool) -> Iterator[Path]:
    """Yield a folder of ours as it is, with whatever its user has added, and export all else."""
    adapter = (user_path(name) / "adapter_config.json").is_file()
    folder = user_path(name) if adapter else fetch_model(name, False, False)
    if adapter and not (folder / "adapter_model.safetensors").is_file():
        raise UserError(f"{name} has no adapter_model.safetensors. Try `pretrainer convert` on it.")
    if adapter or (folder / STAMP).is_file():
        yield folder if adapter else fetch_model(name, True, False)
        return
    from pretrainer.hf.export import export_saved

    with _scratch() as out:
        export_saved(find_model(name, True, trust_remote_code), out)
        yield out


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """To the Hub's client, `model*.safetensors` would match `model-v1/model.safetensors` too."""
    pairs = ((x, y) for x in names for y in patterns if x.count("/") == y.count("/"))
    return [name for name, pattern in pairs if fnmatchcase(name, pattern)]


def push(name: str, repo: str, private: bool, trust_remote_code: bool = False) -> dict[str, Any]:
    with _exported(name, trust_remote_code) as folder, _reaching(repo):
        hub = HfApi()
        repo = hub.create_repo(repo, private=private, exist_ok=True).repo_id
        info, adapter = hub.model_info(repo), (folder / ADAPTER[0]).is_file()
        there, hidden = [file.rfilename for file in info.siblings or ()], info.private
        if adapter and _matching(there, WEIGHTS):
            raise UserError(f"{repo} holds a whole model. Name another repository for an adapter.")
        if hidden and not private:
            notice(
                f"Warning: {repo} exists and stays private. Its settings on the Hub change that."
            )
        if private and not hidden:
            raise UserError(
                f"{repo} exists and is public. Add --public (hub.private=false) to publish there, "
                "or name another repository."
            )
        commit = hub.upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message="Upload a model from Pretrainer",
            ignore_patterns=[*PICKLES, ".*", "*/.*"],
            delete_patterns=list(map(glob.escape, _matching(there, WEIGHTS + ADAPTER + SETTINGS))),
        )
    return {"repo": repo, "private": bool(hidden), "url": commit.commit_url}


def replace_pickles(repo: str) -> dict[str, Any]:
    if user_path(repo).exists():
        raise UserError(f"{repo} is also a path here, which would be read. Run this elsewhere.")
    with _scratch() as out:
        hub = HfApi()
        with _reaching(repo):
            head = hub.model_info(repo).sha
        result = convert(repo, out, [])
        changed = {old: new for old, new in result["files"].items() if new != [old]}
        if not result["pickles"]:
            raise UserError(f"{repo} holds no pickle, so there is nothing to replace.")
        added = sorted(name for names in changed.values() for name in names)
        removed = sorted(changed.keys() - set(added))
        operations: list[Any] = [CommitOperationAdd(name, out / name) for name in added]
        operations += [CommitOperationDelete(name) for name in removed]
        with _reaching(repo):
            commit = hub.create_commit(
                repo,
                operations,
                commit_message="Replace pickles with safetensors and JSON",
                commit_description=_PROPOSAL,
                create_pr=True,
                parent_commit=head,
            )
    return {"repo": repo, "url": commit.pr_url, "added": added, "removed": removed}
