"""The built-in chat templates, written in the Jinja dialect of `transformers`."""

from typing import NamedTuple

# Models that were tuned as Vicuna v1.1 need this text byte for byte.
VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions."
)


class Template(NamedTuple):
    """A chat template's Jinja source, with the special tokens that it needs."""

    source: str
    tokens: tuple[str, ...] = ()  # besides BOS and EOS


# Tools, tool calls and reasoning use the format of Hermes and Qwen, which inference servers parse.
# `system` is the system message or "", and a tool's result is rendered as a user turn.
# The template text is stored with tokenizers and hashed into cache keys, so it must not change.
_PREAMBLE = (
    "{% macro said(turn) %}"
    r"{{ '<think>\n' ~ turn.reasoning_content ~ '\n</think>\n\n' "
    "if turn.reasoning_content else '' }}"
    r"{{ '<tool_response>\n' ~ turn.content ~ '\n</tool_response>' if turn['role'] == 'tool' "
    "else turn.content or '' }}"
    "{% for call in turn.tool_calls or [] %}{% set function = call.function or call %}"
    r"{{ '\n' if turn.content or not loop.first else '' }}"
    r"""{{ '<tool_call>\n{"name": ' ~ function.name | tojson ~ ', "arguments": ' ~ """
    "(function.arguments if function.arguments is string else function.arguments | tojson) ~ "
    r"'}\n</tool_call>' }}{% endfor %}{% endmacro %}"
    "{% macro with_tools(text) %}{{ text }}{% if tools %}"
    r"{{ '\n\n' if text else '' }}{{ 'You may call these tools:\n<tools>\n' }}"
    r"{% for tool in tools %}{{ tool | tojson ~ '\n' }}{% endfor %}{{ '</tools>' }}"
    "{% endif %}{% endmacro %}"
    "{% set has_system = messages[0]['role'] == 'system' %}"
    "{% set system = messages[0].content if has_system else '' %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)
_IS_PLAIN = "turn | length == 2 and turn['role'] != 'tool'"  # such a turn skips the macro
_CONTENT = f"(turn['content'] if {_IS_PLAIN} and 'content' in turn else said(turn))"
_ROLE = "('user' if turn['role'] == 'tool' else turn['role'])"


def _each_turn(opening: str, turn: str, prompt: str) -> str:
    """Build a template from Jinja expressions for its start, a turn and the generation prompt."""
    return (
        f"{_PREAMBLE}{{{{ {opening} }}}}{{% for turn in turns %}}{{{{ {turn} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt} }}}}{{% endif %}}"
    )


def _with_headers(start: str, role: str, end: str, opening: str = "''", trim: str = "") -> str:
    """Build a template in which every turn, including the system message, has a role header."""
    system = f"'{start}system{role}' ~ with_tools(system){trim} ~ '{end}'"
    return _each_turn(
        f"{opening} ~ ({system} if has_system or tools else '')",
        f"'{start}' ~ {_ROLE} ~ '{role}' ~ {_CONTENT}{trim} ~ '{end}'",
        f"'{start}assistant{role}'",
    )


TEMPLATES = {
    "vicuna": Template(
        _each_turn(
            f'bos_token ~ with_tools(system if has_system else "{VICUNA_SYSTEM}") ~ " "',
            f"'ASSISTANT: ' ~ {_CONTENT} ~ eos_token if turn['role'] == 'assistant' else "
            f"{_ROLE} | upper ~ ': ' ~ {_CONTENT} ~ ' '",
            "'ASSISTANT:'",
        )
    ),
    "llama2": Template(
        _each_turn(
            "''",
            f"' ' ~ {_CONTENT} | trim ~ ' ' ~ eos_token if turn['role'] == 'assistant' else "
            r"bos_token ~ '[INST] ' ~ (('<<SYS>>\n' ~ with_tools(system) ~ '\n<</SYS>>\n\n' "
            f"if loop.first and (has_system or tools) else '') ~ {_CONTENT}) | trim ~ ' [/INST]'",
            "''",
        )
    ),
    "llama3": Template(
        _with_headers(
            "<|start_header_id|>", r"<|end_header_id|>\n\n", "<|eot_id|>", "bos_token", " | trim"
        ),
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "chatml": Template(
        _with_headers("<|im_start|>", r"\n", r"<|im_end|>\n"), ("<|im_start|>", "<|im_end|>")
    ),
}
