"""The names of the rules on quality and repetition, and what each one measures."""

from typing import NamedTuple

from pretrainer.curation.filters.limits import REPEATED_NGRAM_RULES, TOP_NGRAM_RULES


class Rule(NamedTuple):
    """A rule that compares one measure of a document with a limit."""

    sentence: str  # for the report
    finding: str  # a template for the measured value
    is_minimum: bool = False  # whether a value below the limit removes the document
    is_share: bool = True  # whether a limit above 1 must be a mistake

    def is_broken(self, value: float, limit: float) -> bool:
        return value < limit if self.is_minimum else value > limit

    def detail(self, value: float, limit: float) -> str:
        """Describe the measured value and the limit, with enough digits to tell them apart."""
        digits = next((n for n in range(3, 9) if round(value, n) != round(limit, n)), 9)
        measured = self.finding.format(f"{round(value, digits):,.12g}")
        return f"{measured}; the {'minimum' if self.is_minimum else 'maximum'} is {limit:,.12g}"


RULES = {
    "too_few_words": Rule("It has too few words.", "its word count is {}", True, False),
    "too_many_words": Rule("It has too many words.", "it has {} words or more", is_share=False),
    "repeated_lines": Rule("Too many of its lines are repeats.", "{} of its lines are repeats"),
    "repeated_line_characters": Rule(
        "Too much of its text is in repeated lines.", "{} of its characters are in repeated lines"
    ),
    **{
        name: Rule(
            f"One run of {n} words makes up too much of it.",
            f"its commonest {n}-gram covers {{}} of its characters",
            is_share=False,  # occurrences can overlap
        )
        for n, name in TOP_NGRAM_RULES.items()
    },
    **{
        name: Rule(
            f"Too much of its text is in repeated runs of {n} words.",
            f"repeated {n}-grams cover {{}} of its characters",
        )
        for n, name in REPEATED_NGRAM_RULES.items()
    },
    "line_punctuation": Rule(
        "Too few of its lines end as a sentence does.",
        "{} of its lines end in closing punctuation",
        is_minimum=True,
    ),
    "line_breaks": Rule(
        "It has too many lines for its words, like a list or a menu.",
        "it has {} line breaks per word",
        is_share=False,
    ),
    "short_words": Rule("Its words are too short.", "its mean word length is {}", True, False),
    "long_words": Rule("Its words are too long.", "its mean word length is {}", is_share=False),
    "hash_signs": Rule("It has too many # signs.", "it has {} # signs per word", is_share=False),
    "ellipses": Rule("It has too many ellipses.", "it has {} ellipses per word", is_share=False),
    "bullet_lines": Rule(
        "Nearly all its lines are bullet points.", "{} of its lines start with a bullet"
    ),
    "ellipsis_lines": Rule(
        "Too many of its lines end in an ellipsis.", "{} of its lines end in an ellipsis"
    ),
    "alphabetic_words": Rule(
        "Too much of it is numbers, punctuation or symbols.",
        "{} of its words and punctuation marks have a letter",
        is_minimum=True,
    ),
    "stop_words": Rule(
        "It lacks the commonest words of its language.",
        "it has {} of its language's stop words",
        is_minimum=True,
        is_share=False,
    ),
}
