"""Generating retrieval cases in LongEval's format (Li et al., 2023), with original wording.

A case depends only on the seed, its size and its number. The answers' depths are spread evenly.
"""

import math
import random
import uuid
from collections.abc import Iterator
from itertools import product
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.seeds import derive_seed
from pretrainer.evaluation.benchmarks.config import Lines, Retrieval

SIZES = {"lines": (200, 300, 400, 500, 600, 680), "topics": (5, 10, 15, 20, 25)}
MAX_VALUE = 50_000
_ADJECTIVES = """amber brave brisk calm clever crisp dusty eager faint fancy fierce gentle giddy
glossy grand hasty hollow humble icy jolly keen lofty lucky mellow misty modest noble odd pale
plain polite proud quiet rapid rough rusty salty sharp shy silent sleepy smooth snug solemn steep
stormy sturdy sunny tame tidy vast vivid warm weary wild witty young zesty"""
_NOUNS = """anchor apple badger basket beacon bridge cabin candle canyon castle cellar cloud comet
copper dragon ember falcon ferry forest garden glacier hammer harbor island jacket kettle ladder
lantern lemon marble meadow mirror monkey needle orchard otter pebble pepper pillow planet rabbit
river saddle shadow spider temple thistle tiger tunnel turtle valley violin wagon walnut window"""
_TOPICS = """baking sourdough bread; keeping bees; learning the cello; restoring old bicycles; how
volcanoes form; the migration of birds; growing tomatoes indoors; the history of paper; training
for a marathon; chess openings; saving for retirement; how vaccines work; deep sea creatures;
building a treehouse; the rings of Saturn; brewing green tea; ancient Roman roads; repairing a leaky
tap; writing short poems; night photography; electric trains; coral reefs; folding origami; desert
survival; medieval castles; wind turbines; adopting a puppy; knitting scarves; sailing small boats;
the rules of cricket"""
_EXCHANGES = (
    (
        "Where should a beginner start with it?",
        "Start small. Read one good introduction, write down what surprises you, and give it a "
        "little time on most days rather than a lot of time once in a while.",
    ),
    (
        "What do people most often get wrong about it?",
        "They expect it to be simple, and stop at the first explanation that they hear. The "
        "details matter, and they usually become clear only the second or third time around.",
    ),
    (
        "Is it worth asking an expert?",
        "Yes, once you have a question of your own. Someone with years of practice can tell you "
        "in a minute which of your ideas will hold, and which books you can safely leave shut.",
    ),
    (
        "How long would it take me to know the basics?",
        "A few weeks are enough to follow a conversation about it. After a season you will "
        "notice things that others miss, and after a year you could explain them to a friend.",
    ),
    (
        "Has much changed about it over the years?",
        "The tools have changed more than the ideas. What careful people noticed long ago mostly "
        "still holds, though today we can measure it far better and share it much faster.",
    ),
    (
        "Why do people care so much about it?",
        "It rewards attention. Each answer leads to two more questions, and there is always "
        "someone nearby who is glad to compare notes and argue about the finer points.",
    ),
    (
        "Could I interest my children in it?",
        "Very likely. Show them one striking example, let them ask whatever they like, and stop "
        "while they still want more. Lectures tend to have the opposite effect.",
    ),
    (
        "Does it cost much to go further?",
        "Not at first. A library, a notebook and some patience take you a long way, and by the "
        "time that you need more, you will know exactly what is worth paying for.",
    ),
)


def _keys(style: str, count: int, rng: random.Random) -> list[str]:
    """Return `count` distinct line names in the given style."""
    if style == "numbers":
        return [str(number) for number in range(1, count + 1)]
    adjectives, nouns = _ADJECTIVES.split(), _NOUNS.split()
    keys: dict[str, None] = {}  # an ordered set
    if style == "similar" and count < len(nouns) ** 2:  # neither word alone identifies a line
        side = math.isqrt(count) + 1
        pairs = product(rng.sample(adjectives, side), rng.sample(nouns, side))
        return rng.sample(list(map("-".join, pairs)), count)
    while len(keys) < count:
        if style == "uuid":
            key = str(uuid.UUID(int=rng.getrandbits(128), version=4))
        elif style == "letters":
            key = "".join(rng.choices("ABCDEF", k=max(6, 2 * len(str(count)))))
        else:
            num_adjectives = max(1, len(str(count)) - 2)  # enough for `count` distinct names
            key = "-".join([*rng.choices(adjectives, k=num_adjectives), rng.choice(nouns)])
        keys[key] = None
    return list(keys)


def _lines(size: int, asked: int, options: Lines, rng: random.Random) -> dict[str, Any]:
    keys = _keys(options.keys, size, rng)
    values = [rng.randint(1, MAX_VALUE) for _ in keys]
    lines = [f"line {k}: REGISTER_CONTENT is <{v}>" for k, v in zip(keys, values, strict=True)]
    others = [n for n in range(size) if n != asked]
    turns = []
    for n in [asked, *rng.sample(others, min(options.questions, size) - 1)]:
        turns.append({"role": "user", "content": f"Give the number in line {keys[n]}:"})
        turns.append({"role": "assistant", "content": lines[n]})
    turns[0]["content"] = "\n".join(["Remember these lines.", *lines, turns[0]["content"]])
    return {
        "prompt": turns[0]["content"],
        "expected_number": values[asked],
        "random_idx": [keys[asked], asked],
        "num_lines": size,
        "correct_line": lines[asked],
        "messages": turns,
    }


def _topics(size: int, asked: int, rng: random.Random) -> dict[str, Any]:
    pool = [" ".join(topic.split()) for topic in _TOPICS.split(";")]
    if size > len(pool):
        raise UserError(f"task.sizes: there are {len(pool)} topics, not {size}. Lower it.")
    topics = rng.sample(pool, size)
    parts = ["Here is a record of our talks. Remember their order."]
    for topic in topics:
        parts += [f"USER: Our next topic is {topic}.", f"ASSISTANT: Gladly. Ask me about {topic}."]
        for question, answer in rng.sample(_EXCHANGES, len(_EXCHANGES)):
            parts += [f"USER: {question}", f"ASSISTANT: {answer}"]
    which = "the first topic" if asked == 0 else f"the topic right after {topics[asked - 1]}"
    prompt = "\n".join([*parts, f"That is the whole record. What was {which}? Give only its name."])
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": topics[asked]}]
    return {"prompt": prompt, "topics": topics, "asked": asked, "messages": turns}


def generate_cases(name: str, options: Retrieval) -> Iterator[dict[str, Any]]:
    """Yield the cases of `lines` or `topics`. Each has `messages`, so `sft` can train on it."""
    for size in options.sizes or SIZES[name]:
        for number in range(options.cases):
            rng = random.Random(derive_seed(options.seed, name, size, number))
            asked = int(size * (number + rng.random()) / options.cases)
            if isinstance(options, Lines):
                yield {"test_id": number, **_lines(size, asked, options, rng)}
            else:
                yield {"test_id": number, **_topics(size, asked, rng)}
