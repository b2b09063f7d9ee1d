"""The tokenizer that `transformers` loads from a folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrainer.core.hub import cached_name
from pretrainer.tokenization.errors import without_panic


def auto_tokenizer(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    options["trust_remote_code"] = trust_remote_code
    if "config" in options or (folder / "pretrainer.json").is_file():
        # Our own export has the tokenizer of its training, which no model type may overrule.
        options.setdefault("config", PreTrainedConfig())
    elif name := cached_name(folder):  # it knows by name the models whose files give a wrong class
        with suppress(ValueError, OSError):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            config.name_or_path, options["config"] = name, config
    with without_panic():
        return AutoTokenizer.from_pretrained(folder, **options)
