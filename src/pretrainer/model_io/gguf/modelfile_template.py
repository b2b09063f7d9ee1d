"""Translates a Jinja chat template into the Go template that Ollama needs before version 0.30.

A template is treated as a table of the text that stands between two messages, by their roles. The
table is read from sample conversations, and is kept only if it reproduces longer ones. Tools are
left out, because Ollama's JSON has other spacing and another order of keys than the model learned.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from pretrainer.core.console import warn
from pretrainer.model_io.gguf.chat_probes import QUESTION, REPLY, TemplateProbe, conversation

# Two consecutive states of a conversation. A state is a role, "start", "end", or "instructions" for
# a system message that comes first.
Step = tuple[str, str]
# The first conversation of each group yields its steps, and all of them must then be reproduced.
# Only the first group is required.
_SAMPLES = (
    ("user assistant user", "user", "user assistant user assistant user assistant user"),
    ("system user", "system user assistant user", "system user assistant user assistant user"),
    ("assistant user", "assistant user assistant user"),
    ("system assistant user", "system assistant user assistant user"),
    ("user assistant system user", "system user assistant system user assistant user"),
)
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
# Go templates cannot trim. These loops remove from `$text` the characters that replace CHARACTERS.
# They index bytes, so the second steps back over UTF-8's continuation bytes, and since there is no
# subtraction either, it takes the length of a slice for that.
_TRIM_LEFT = """\
{{- range len $text }}{{ $first := printf "%.1s" $text }}
  {{- if eq $first CHARACTERS }}
  {{- $text = slice $text (len $first) }}{{ else }}{{ break }}{{ end }}
{{- end }}"""
_TRIM_RIGHT = """\
{{- range len $text }}{{ if not $text }}{{ break }}{{ end }}{{ $n := len (slice $text 1) }}
  {{- range 3 }}{{ if and (ge (index $text $n) 128) (lt (index $text $n) 192) }}
  {{- $n = len (slice $text 1 $n) }}{{ end }}{{ end }}
  {{- if eq (slice $text $n) CHARACTERS }}
  {{- $text = slice $text 0 $n }}{{ else }}{{ break }}{{ end }}
{{- end }}"""


@dataclass
class Layout:
    """What a template writes before each message, and where it trims the message's content."""

    texts: dict[Step, str] = field(default_factory=dict)
    trims_left: dict[Step, str] = field(default_factory=dict)  # the characters that it removes
    trims_right: dict[Step, str] = field(default_factory=dict)

    def render(self, roles: str, contents: list[str]) -> str:
        text = ""
        for step, content in zip(_steps(roles), [*contents, ""], strict=True):
            content = content.lstrip(self.trims_left.get(step, ""))
            content = content.rstrip(self.trims_right.get(step, ""))
            text += self.texts.get(step, "") + content
        return text


def _steps(roles: str) -> list[Step]:
    states = re.sub("^system", "instructions", roles).split()
    return list(pairwise(["start", *states, "end"]))


def _contents(roles: str, pattern: str) -> list[str]:
    return [pattern.format(f"{QUESTION}{number}x") for number in range(len(roles.split()))]


def _read_layout(probe: TemplateProbe, roles: str) -> Layout:
    """Return the layout of one conversation. It is empty unless each message is written once."""
    steps, contents = _steps(roles), _contents(roles, "{}")
    texts = re.split("|".join(contents), probe.render(conversation(roles, contents)) or "")
    if len(texts) != len(steps):
        return Layout()
    layout = Layout(dict(zip(steps, texts, strict=True)))
    for space in _WHITE_SPACE:
        padding = space * 8  # more than a template writes by itself
        padded = probe.render(conversation(roles, _contents(roles, f"{padding}{{}}{padding}")))
        for step, content in zip(steps, contents, strict=False):
            if padding + content not in (padded or ""):
                layout.trims_left[step] = layout.trims_left.get(step, "") + space
            if content + padding not in (padded or ""):
                layout.trims_right[step] = layout.trims_right.get(step, "") + space
    return layout


def _extend(layout: Layout, probe: TemplateProbe, samples: tuple[str, ...]) -> Layout | None:
    """Return `layout` with the steps of a group of samples, or None if it cannot render them."""
    new = _read_layout(probe, samples[0])
    extended = Layout(
        new.texts | layout.texts,
        new.trims_left | layout.trims_left,
        new.trims_right | layout.trims_right,
    )
    for roles in samples:
        for pattern in ("{}", '\n {}: "Été" <b>&\r\n\n  中 \\ it\'s \n'):
            contents = _contents(roles, pattern)
            if probe.render(conversation(roles, contents)) != extended.render(roles, contents):
                return None
    return extended


def _literal(text: str) -> str:
    """Quote a text for Go, without the characters that would end or change a Modelfile's value."""
    parts = (
        c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text
    )
    # Go reads \xHH as a byte, and \u00HH as a character.
    escaped = (re.sub(r"^\\x", r"\\u00", part) for part in parts)
    return '"' + "".join(escaped).replace('"', r"\x22") + '"'


def _is_step(*steps: Step) -> str:
    return "eq $step " + " ".join(f'"{before} {after}"' for before, after in sorted(steps))


def _trimming(trims: dict[Step, str], loop: str) -> Iterator[str]:
    """Yield the lines that run a trimming loop in the steps that need it."""
    for characters in sorted(set(trims.values())):
        steps = [step for step in trims if trims[step] == characters]
        yield f"{{{{- if {_is_step(*steps)} }}}}"
        yield loop.replace("CHARACTERS", " ".join(map(_literal, characters))) + "{{ end }}"


def _reasoning(probe: TemplateProbe) -> list[str]:
    """Return the lines that write a reply's reasoning, if the template puts it in `<think>` tags.

    Ollama finds the tags in these lines, and then keeps the reasoning apart from the reply.
    """
    messages: list[dict[str, Any]] = conversation("user assistant user", [QUESTION, REPLY, "Why?"])
    messages[1]["reasoning_content"] = "Hmm"
    pattern = rf"<think>\n*Hmm\n*</think>\n*(?={REPLY})"
    match = re.search(pattern, probe.render(messages[:2], prompt=False) or "")
    if not match:
        return []
    is_kept = re.search(pattern, probe.render(messages) or "")
    condition = ".Thinking" if is_kept else "and .Thinking (eq (len (slice $.Messages $i)) 1)"
    block = match[0].replace("Hmm", "{{ .Thinking }}")
    return [f"{{{{- if {condition} }}}}{block}{{{{ end }}}}"]


def _generation_prompt(probe: TemplateProbe, layout: Layout) -> str:
    """Return the actions that write the text after the user's last message."""
    usual = f"{{{{ {_literal(layout.texts['user', 'end'])} }}}}"
    cases = ""
    for think, condition in ((True, ".Think"), (False, "(not .Think)")):
        text = probe.render(conversation("user", [QUESTION]), enable_thinking=think) or ""
        before, _, after = text.partition(QUESTION)
        if before == layout.texts["start", "user"] and after != layout.texts["user", "end"]:
            cases += f"{{{{ if and .IsThinkSet {condition} }}}}{{{{ {_literal(after)} }}}}"
            cases += "{{ else }}"
    return cases + usual + "{{ end }}" * cases.count("{{ else }}")


def go_template(probe: TemplateProbe, added_bos: str) -> str | None:
    """Return a Go template that renders as the probed template does, or None if there is none.

    `added_bos` is the BOS token that Ollama puts before each prompt by itself, or "".
    """
    layout = _extend(Layout(), probe, _SAMPLES[0])
    if layout is None:
        return None
    for samples in _SAMPLES[1:]:
        layout = _extend(layout, probe, samples) or layout
    with_system = probe.render(conversation("system user", [REPLY, QUESTION])) or ""
    if REPLY in with_system and ("start", "instructions") not in layout.texts:
        warn(
            "the Modelfile cannot place a system message where the chat template does, so Ollama "
            "may refuse one. Put its text into the user's message."
        )
    # Under a template such as Vicuna's, the model generates the space before its reply. Ollama
    # leaves it in the reply, so that it would be doubled when the reply comes back as history.
    generated = layout.texts["user", "assistant"].removeprefix(layout.texts["user", "end"])
    if generated.isspace():
        layout.trims_left.setdefault(("user", "assistant"), generated)

    lines = [
        '{{- $before := "start" }}',
        "{{- range $i, $_ := .Messages }}",
        "{{- $role := .Role }}",
        '{{- if and (eq $i 0) (eq $role "system") }}{{ $role = "instructions" }}{{ end }}',
        '{{- $step := print $before " " $role }}',
    ]
    keyword = "if"
    for step, text in sorted(layout.texts.items()):
        if step[1] != "end":
            text = text.removeprefix(added_bos) if step[0] == "start" else text
            lines.append(f"{{{{- {keyword} {_is_step(step)} }}}}{{{{ {_literal(text)} }}}}")
            keyword = "else if"
    # When Ollama shortens a long chat, a reply may come first. Some templates refuse that.
    if greetings := {("start", "assistant"), ("instructions", "assistant")} - layout.texts.keys():
        lines.append(f"{{{{- else if {_is_step(*greetings)} }}}}{{{{ continue }}}}")
    # Calling a template that does not exist is the only way to fail with a message.
    lines += ['{{- else }}{{ template "This model takes no such role here" $step }}', "{{- end }}"]
    lines += [*_reasoning(probe), "{{- $text := .Content }}"]
    lines += _trimming(layout.trims_left, _TRIM_LEFT)
    lines += _trimming(layout.trims_right, _TRIM_RIGHT)
    lines += ["{{- $text }}{{ $before = $role }}", "{{- end }}"]
    lines.append(f'{{{{- if eq $before "user" }}}}{_generation_prompt(probe, layout)}{{{{ end }}}}')
    return "\n".join(lines)
