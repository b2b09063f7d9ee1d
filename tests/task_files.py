"""Small files for each task, in TencentPretrain's formats, which a tiny model can learn."""

import json
import random
from pathlib import Path

from pictures import media_corpus

ANIMALS = ["heron", "otter", "moth", "lynx"]
PLACES = ["harbour", "meadow", "attic", "old quarry"]
MOODS = {"good": ["fine", "lovely"], "bad": ["dull", "awful"]}
FILLER = ["we", "saw", "that", "it", "was", "there", "then", "again"]
WORDS = [*ANIMALS, *" ".join(PLACES).split(), *MOODS, *MOODS["good"], *MOODS["bad"], *FILLER]
PROMPT = [
    "objective.template=[TEXT_A] it was [ANS]",
    "objective.answer_words={good: fine, bad: dull}",
]


def table(header, rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in [header.split(), *rows])


class Writer:
    def __init__(self, count, seed):
        self.rng, self.numbers = random.Random(seed), range(count)

    def among(self, *parts):
        words = [*self.rng.choices(FILLER, k=self.rng.randint(1, 4)), *parts]
        return " ".join(self.rng.sample(words, len(words)))

    def each(self, choices):
        return [self.rng.choice(list(choices)) for _ in self.numbers]

    def classifier(self):
        return table(
            "label text_a", [(x, self.among(self.rng.choice(MOODS[x]))) for x in self.each(MOODS)]
        )

    prompt = classifier

    def animals(self):
        return table("label text_a", [(x, self.among(x)) for x in self.each(ANIMALS)])

    def multi_label(self):
        sets = [self.rng.sample(range(4), size) for size in self.each([1, 2])]
        rows = [(",".join(map(str, x)), self.among(*(ANIMALS[n] for n in x))) for x in sets]
        return table("label text_a", rows)

    def siamese(self):
        rows = [(x, self.among("moth"), self.among(MOODS[x][0])) for x in self.each(MOODS)]
        return table("label text_a text_b", rows)

    def regression(self):
        return table("label text_a", [(n / 2, self.among(ANIMALS[n])) for n in self.each(range(4))])

    def ranking(self):
        rows = [(n // 3, int(n % 3 == 1)) for n in self.numbers]
        rows = [
            (*x, f"we saw {ANIMALS[x[0] % 4]}", self.among(["dull", "fine"][x[1]])) for x in rows
        ]
        return table("qid label text_a text_b", rows)

    def simcse(self):
        pairs = [(self.rng.choice(ANIMALS), self.rng.choice(PLACES)) for _ in self.numbers]
        return table("text_a text_b", [(self.among(*x), self.among(*x)) for x in pairs])

    def retrieval(self):
        topics = [(animal, place) for animal in ANIMALS for place in PLACES]
        rows = []
        for topic in self.each(topics):
            passage, negative = (
                f"{x[0]} was there {x[1]}" for x in (topic, self.rng.choice(topics))
            )
            rows.append((self.among(*topic), passage, negative if self.rng.random() < 0.5 else ""))
        return table("query positive negative", rows)

    def ner(self):
        tags = dict.fromkeys(ANIMALS, "B-PET") | dict.fromkeys([*PLACES, "old"], "B-LOC")
        tags["quarry"] = "I-LOC"
        texts = [self.among(x, self.rng.choice(PLACES)) for x in self.each(ANIMALS)]
        return table(
            "text_a label", [(x, " ".join(tags.get(w, "O") for w in x.split())) for x in texts]
        )

    def extractive_qa(self):
        paragraphs = []
        for number, place in enumerate(self.each(PLACES)):
            context = self.among(place, self.rng.choice(ANIMALS))
            answers = [{"text": place, "answer_start": context.index(place)}]
            qas = [{"id": f"q{number}", "question": "was it there", "answers": answers}]
            paragraphs.append({"context": context, "qas": qas})
        return json.dumps({"data": [{"title": "t", "paragraphs": paragraphs}]}, indent=1)

    def multiple_choice(self):
        records = []
        for number, animal in enumerate(self.each(ANIMALS)):
            choices = [animal, *self.rng.sample(PLACES, self.rng.randint(1, 3))]
            question = {"question": "we saw", "choice": self.rng.sample(choices, len(choices))}
            records.append([[self.among()], [question | {"answer": animal, "id": number}], "p"])
        return json.dumps(records)

    def cloze(self):
        lines = []
        for number, animal in enumerate(self.each(ANIMALS)):
            blank, candidates = f"#idiom{number:06}#", self.rng.sample([animal, *PLACES[:2]], 3)
            record = {"content": [self.among(blank)], "candidates": candidates}
            lines.append(json.dumps(record | {"answers": {blank: candidates.index(animal)}}))
        return "\n".join(lines)

    def text2text(self):
        return table(
            "text_a label", [(self.among(ANIMALS[n]), PLACES[n]) for n in self.each(range(4))]
        )


def task_file(task, split="train", count=96):
    """Write a task's data into the current folder, and return the value for `data.train`."""
    seed = 0 if split == "train" else 1
    writer = Writer(count, seed)
    if task in ("image_classifier", "speech2text"):
        return media_corpus(
            "labelled_images" if "image" in task else "transcribed", count // 3, seed
        )
    if task == "multi_task":
        return f"[{task_file('classifier', split, count)}, {task_file('animals', split, count)}]"
    (folder := Path(task)).mkdir(exist_ok=True)
    text = getattr(writer, task)()
    (path := folder / f"{split}.{'json' if text[0] in '[{' else 'tsv'}").write_text(text)
    return path


def task_args(task, out="run", *extra):
    """Return the command that fine-tunes on a task's files."""
    data = [f"data.train={task_file(task)}", f"data.valid={task_file(task, 'dev', 24)}"]
    options = PROMPT if task == "prompt" else []
    return ["finetune", task, *data, f"out={out}", *options, *extra]
