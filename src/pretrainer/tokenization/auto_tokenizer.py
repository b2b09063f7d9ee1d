"""Loading a folder's tokenizer with the `AutoTokenizer` of `transformers`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrainer.core.hub import cached_repo_name
from pretrainer.tokenization.errors import convert_panics


def auto_tokenizer(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    """Call `AutoTokenizer.from_pretrained`, with a config that makes it choose the right class."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    options["trust_remote_code"] = trust_remote_code
    if "config" in options or (folder / "pretrainer.json").is_file():
        # An export holds the tokenizer used in training. An empty config keeps AutoTokenizer from
        # replacing it with the model type's class.
        options.setdefault("config", PreTrainedConfig())
    elif name := cached_repo_name(folder):
        # AutoTokenizer recognises, by their Hub names, models whose files state a wrong class.
        with suppress(ValueError, OSError):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            config.name_or_path = name
            options["config"] = config
    with convert_panics():
        return AutoTokenizer.from_pretrained(folder, **options)
