"""Uploads a model to the Hugging Face Hub, or proposes safe copies of a repository's pickles."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from pretrainer.conversion.convert import convert
from pretrainer.core import storage
from pretrainer.core.cache_usage import use_entry
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import PretrainerError, UserError, first_line
from pretrainer.core.files import PARTIAL, cache_folder, read_json, user_path
from pretrainer.core.hub import cached_repo_name, is_hub_name, public_name, retry_hub
from pretrainer.core.retries import http_status
from pretrainer.core.secrets import without_url_secrets
from pretrainer.model_io.load.locate import fetch_model
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.processor import PROCESSOR_CONFIG
from pretrainer.model_io.save.model_card import is_generated
from pretrainer.model_io.sentence_modules import MODULE_FILES
from pretrainer.model_io.sentence_settings import MODEL_CONFIG, MODULES, TRANSFORMER_CONFIG
from pretrainer.model_io.training_metadata import METADATA_FILE
from pretrainer.tokenization.processor import MEDIA_FILES, TARGET_FOLDER
from pretrainer.tokenization.tokenizer import CHAT_TEMPLATE_FILE

T = TypeVar("T")

CARD, SECOND_CARD = "README.md", "PRETRAINER.md"
PICKLES = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.pickle"]
# An upload deletes earlier weights, which would be loaded instead of the new ones or beside them.
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*"]
WEIGHTS += ["tf_model*.h5*", "flax_model*.msgpack*", "rust_model.ot", "model.ckpt*", "model.onnx*"]
WEIGHTS += ["consolidated*.safetensors*", "consolidated*.pth"]
WEIGHTS += ["onnx/model*.onnx*", "openvino/openvino_model*"]  # sentence-transformers loads these
ADAPTER = ["adapter_config.json", "adapter_model.*"]
# It also deletes earlier files of these names, which would override or add to the new settings.
SETTINGS = [
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    CHAT_TEMPLATE_FILE,
]
SETTINGS += [PROCESSOR_CONFIG, *MEDIA_FILES, f"{TARGET_FOLDER}tokenizer.json"]
SETTINGS += ["tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "tekken.json"]
SETTINGS += ["vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece*.model"]
SETTINGS += ["spm.model", "chat_template.json", "additional_chat_templates/*.jinja"]
SETTINGS += [MODULES, TRANSFORMER_CONFIG, MODEL_CONFIG, *MODULE_FILES]
_PR_DESCRIPTION = (
    "Loading a pickle can run any code. This replaces each one with its contents in safetensors "
    "and JSON, which `pretrainer convert` read without executing anything."
)


def _request(repo: str, request: Callable[[], T]) -> T:
    """Run a Hub request, and turn its failures into errors that name the fix."""
    try:
        return retry_hub(repo, request)
    except PretrainerError:
        raise
    except errors.HFValidationError:
        raise UserError(
            f"{repo} cannot name a repository. Write OWNER/NAME, in letters, digits, `-`, `_` and "
            "`.`."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise UserError(f"{repo} cannot be written to offline. Unset HF_HUB_OFFLINE.") from None
    except Exception as error:  # HTTP clients and the Hub raise many kinds
        refused = http_status(error) in (401, 402, 403, 404)
        if refused or isinstance(error, errors.LocalTokenNotFoundError):
            raise UserError(
                f"The Hub refuses to write to {repo}: {first_line(error)}. Check the name, and log "
                "in with a token that may write there: `hf auth login`, or HF_TOKEN."
            ) from None
        raise PretrainerError(
            f"The upload to {repo} failed: {first_line(error)}. Nothing here is lost."
        ) from None


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=cache_folder("uploads")) as folder:
        use_entry(Path(folder), "uploading a model")
        yield Path(folder) / "model"


@contextmanager
def _folder_to_upload(name: str, trust_remote_code: bool) -> Iterator[Path]:
    """Yield the folder to upload, exporting the model to a temporary folder if necessary.

    An adapter or a Pretrainer export is uploaded as it is, with any files that its user has added.
    """
    adapter = (user_path(name) / "adapter_config.json").is_file()
    folder = user_path(name) if adapter else fetch_model(name, False, False)
    if adapter and not (folder / "adapter_model.safetensors").is_file():
        raise UserError(f"{name} has no adapter_model.safetensors. Try `pretrainer convert` on it.")
    if adapter or (folder / METADATA_FILE).is_file():
        yield folder if adapter else fetch_model(name, True, False)
        return
    from pretrainer.model_io.save.export import export_pretrained

    with _scratch_folder() as out:
        export_pretrained(find_model(name, True, trust_remote_code), out)
        yield out


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the names that match a pattern at the same folder depth.

    The Hub's client would also match `model-v1/model.safetensors` to `model*.safetensors`.
    """
    return [
        name
        for name, pattern in product(names, patterns)
        if name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)
    ]


def _open_repo(repo: str, private: bool) -> tuple[str, bool, list[str]]:
    """Create the repository if need be. Return its name, whether it is private, and its files."""
    hub = HfApi()
    name = _request(repo, lambda: hub.create_repo(repo, private=private, exist_ok=True)).repo_id
    info = _request(name, lambda: hub.model_info(name))
    if private and not info.private:
        raise UserError(
            f"{name} exists and is public. Add --public (hub.private=false) to publish there, "
            "or name another repository."
        )
    return name, bool(info.private), [file.rfilename for file in info.siblings or ()]


def require_writable(repo: str, private: bool) -> None:
    """Raise now if an upload would be refused, by trying every step before the commit."""
    name, _, _ = _open_repo(repo, private)
    _request(name, lambda: HfApi().preupload_lfs_files(name, [CommitOperationAdd(CARD, b"\n")]))


def _should_upload(name: str) -> bool:
    hidden = any(part.startswith(".") for part in name.split("/"))
    return not hidden and not any(fnmatchcase(name, pattern) for pattern in PICKLES)


def _without_local_base(files: dict[str, Path]) -> dict[str, bytes]:
    """Return an adapter's config and card with the base model's local path removed.

    The result is empty if the adapter names no local path.
    """
    config = read_json(files[ADAPTER[0]])
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        return {}
    if is_hub_name(f"{base}@{config['revision']}" if config.get("revision") else base):
        return {}
    config["base_model_name_or_path"] = repo = cached_repo_name(Path(base))
    if repo:
        config["revision"] = Path(base).name
    else:
        notice(
            f"The adapter's base, {base}, is not on the Hub, so the upload names none. Its users "
            "pass the base to `PeftModel.from_pretrained`."
        )
    changed = {ADAPTER[0]: json.dumps(config, indent=2).encode()}
    if CARD in files:  # peft names the base in the card's metadata and in its tags
        local_path = re.escape(base.encode())
        metadata = rb"(?m)^(base_model: |- base_model:adapter:)" + local_path + rb"\r?\n"
        card = re.sub(metadata, b"", files[CARD].read_bytes())
        changed[CARD] = card.replace(base.encode(), (repo or public_name(base)).encode())
    return changed


def _should_keep_card(repo: str, new_card: Path | bytes) -> bool:
    """Return whether a person wrote the repository's card, while `new_card` is only generated."""
    content = new_card if isinstance(new_card, bytes) else new_card.read_bytes()
    if not is_generated(content.decode(errors="replace")):
        return False
    with _scratch_folder() as folder:
        downloaded = _request(repo, lambda: HfApi().hf_hub_download(repo, CARD, local_dir=folder))
        text = Path(str(downloaded)).read_text(encoding="utf-8", errors="replace")
    return bool(text.strip()) and not is_generated(text)


def _commit(
    repo: str, files: dict[str, Path | bytes], removed: Sequence[str], **options: Any
) -> Any:
    def request() -> Any:  # the client consumes the operations, so each retry needs new ones
        operations: list[Any] = [CommitOperationDelete(name, is_folder=False) for name in removed]
        operations += [CommitOperationAdd(name, content) for name, content in files.items()]
        return HfApi().create_commit(repo, operations, **options)

    return _request(repo, request)


def push(name: str, repo: str, private: bool, trust_remote_code: bool = False) -> dict[str, Any]:
    """Upload a model or an adapter in one commit, which also deletes the files that it replaces."""
    with _folder_to_upload(name, trust_remote_code) as folder:
        local = {
            file: path for file, path in storage.list_files(folder).items() if _should_upload(file)
        }
        adapter = ADAPTER[0] in local
        files: dict[str, Path | bytes] = dict(local)
        if adapter:
            files |= _without_local_base(local)
        repo, is_private, remote = _open_repo(repo, private)
        if adapter and _matching(remote, WEIGHTS):
            raise UserError(f"{repo} holds a whole model. Name another repository for an adapter.")
        if is_private and not private:
            warn(f"{repo} exists and stays private. Its settings on the Hub change that.")
        if CARD in remote and CARD in files and _should_keep_card(repo, files[CARD]):
            files[SECOND_CARD] = files.pop(CARD)
            notice(f"{repo} keeps its own {CARD}. The new model's card is {SECOND_CARD}.")
        replaced = _matching(remote, [*WEIGHTS, *ADAPTER, *SETTINGS, SECOND_CARD])
        removed = sorted(set(replaced) - files.keys())
        commit = _commit(repo, files, removed, commit_message="Upload a model from Pretrainer")
    return {"repo": repo, "private": is_private, "url": without_url_secrets(str(commit.commit_url))}


def replace_pickles(repo: str) -> dict[str, Any]:
    """Open a pull request that replaces a repository's pickles with safetensors and JSON."""
    if user_path(repo).exists():
        raise UserError(f"{repo} is also a path here, which would be read. Run this elsewhere.")
    with _scratch_folder() as out:
        head = _request(repo, lambda: HfApi().model_info(repo)).sha
        result = convert(repo, out, [])
        changed = {old: new for old, new in result["files"].items() if new != [old]}
        if not result["pickles"]:
            raise UserError(f"{repo} holds no pickle, so there is nothing to replace.")
        added = sorted(name for names in changed.values() for name in names)
        removed = sorted(changed.keys() - set(added))
        commit = _commit(
            repo,
            {name: out / name for name in added},
            removed,
            commit_message="Replace pickles with safetensors and JSON",
            commit_description=_PR_DESCRIPTION,
            create_pr=True,
            parent_commit=head,
        )
    url = without_url_secrets(commit.pr_url)
    return {"repo": repo, "url": url, "added": added, "removed": removed}
