"""The chat templates that have names, in the Jinja of `transformers`."""

from typing import NamedTuple

# Models that were tuned as Vicuna v1.1 need this text byte for byte.
VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions."
)
_HAS_SYSTEM = "messages[0].role == 'system'"


class Template(NamedTuple):
    source: str
    tokens: tuple[str, ...] = ()  # the special ones that it needs beside BOS and EOS


def _each_turn(opening: str, turn: str, prompt: str) -> str:
    return (
        f"{{{{ {opening} }}}}{{% for turn in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt} }}}}{{% endif %}}"
    )


TEMPLATES = {
    "vicuna": Template(
        _each_turn(
            f'bos_token ~ (messages[0].content if {_HAS_SYSTEM} else "{VICUNA_SYSTEM}") ~ " "',
            "'USER: ' ~ turn.content ~ ' ' if turn.role == 'user' else "
            "'ASSISTANT: ' ~ turn.content ~ eos_token if turn.role == 'assistant' else ''",
            "'ASSISTANT:'",
        )
    ),
    "llama2": Template(
        _each_turn(
            "''",
            r"bos_token ~ '[INST] ' ~ (('<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' "
            f"if loop.index0 == 1 and {_HAS_SYSTEM} else '') ~ turn.content) | trim ~ ' [/INST]' "
            "if turn.role == 'user' else "
            "' ' ~ turn.content | trim ~ ' ' ~ eos_token if turn.role == 'assistant' else ''",
            "''",
        )
    ),
    "llama3": Template(
        _each_turn(
            "bos_token",
            r"'<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' ~ turn.content | trim ~ "
            "'<|eot_id|>'",
            r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        ),
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "chatml": Template(
        _each_turn(
            "''",
            r"'<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n'",
            r"'<|im_start|>assistant\n'",
        ),
        ("<|im_start|>", "<|im_end|>"),
    ),
}
