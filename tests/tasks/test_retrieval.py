"""Tests the retrieval task's loss and metrics against sentence-transformers and scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sklearn.metrics import ndcg_score

import pretrainer
from pretrainer.tasks import retrieval_metrics
from pretrainer.tasks.retrieval_metrics import score_queries

from support import (
    assert_same_run,
    random_hf_model,
    refused,
    step_lines,
    succeed,
    thorough,
    write_jsonl,
)
from task_files import ANIMALS, PLACES, task_args

PROMPTS = {"query": "we saw ", "document": "there was "}
TRIPLETS = [
    {
        "query": f"that {animal}",
        "positive": f"{animal} it was {place} " * 3 + "again",
        "negative": place,
    }
    for animal, place in zip(ANIMALS, PLACES, strict=True)
]
ON_CPU = ["train.precision=fp32", "train.device=cpu"]


def embedding_model(bert, *more):
    parts = [modules.Transformer(str(bert), max_seq_length=12), modules.Pooling(32, "max"), *more]
    return SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu").eval()


@pytest.fixture(scope="module")
def base(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    embedding_model(bert).save(str(folder), create_model_card=False)
    return folder


def first_step(base, rows, *keys, out="run"):
    """Train one step on the first rows of a file, and return its line of metrics."""
    valid = write_jsonl("valid.jsonl", [{"query": "fine", "passage": "lovely"}])
    data = [f"data.train={write_jsonl('rows.jsonl', rows)}", f"data.valid={valid}"]
    steady = ["model.dropout=0", "data.shuffle=false", "train.steps=1", *ON_CPU]
    succeed("finetune", "retrieval", f"model.path={base}", *data, f"out={out}", *steady, *keys)
    return step_lines(Path(out))[0]


def gradient_norm(loss, model):
    loss.backward()
    grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return torch.nn.utils.get_total_norm(grads).item()


@pytest.mark.integration
def test_the_loss_is_that_of_sentence_transformers_with_the_bases_own_settings(base):
    model = SentenceTransformer(str(base), device="cpu").eval()
    features = [
        model.preprocess([row[key] for row in TRIPLETS], prompt=PROMPTS.get(key, "there was "))
        for key in ("query", "positive", "negative")
    ]
    loss = MultipleNegativesRankingLoss(model)(features, None)
    line = first_step(base, TRIPLETS, "train.batch_size=4")
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert line["grad_norm"] == pytest.approx(gradient_norm(loss, model), rel=1e-3)


@pytest.mark.integration
@pytest.mark.parametrize(
    "keys",
    [
        "train.micro_batch_size=6",
        "train.micro_batch_size=1",
        *thorough(
            "train.micro_batch_size=2 parallel.processes=2",
            "train.micro_batch_size=1 parallel.processes=3 parallel.shard=true",
            "train.micro_batch_size=3 train.compile=true",
        ),
    ],
)
def test_no_relevant_or_repeated_passage_is_a_negative(base, keys):
    rows = [
        ("heron", "harbour", []),
        ("otter", "harbour", ["attic"]),  # a repeated passage
        ("moth", "attic", ["meadow", "old quarry"]),  # one negative is the next row's positive
        ("moth", "meadow", ["meadow"]),
        ("lynx", "old quarry", ["dull"]),
        ("lynx", "old quarry", ["awful", "dull"]),
        ("heron", "dull", []),  # this row is not in the batch, but its passage is
    ]
    model = SentenceTransformer(str(base), device="cpu").eval()

    def vector(text, name):
        return model(model.preprocess([text], prompt=PROMPTS[name]))["sentence_embedding"]

    in_batch = {text for _, positive, negatives in rows[:6] for text in (positive, *negatives)}
    loss = 0
    for query, positive, _ in rows[:6]:
        wrong = in_batch - {passage for other, passage, _ in rows if other == query}
        passages = torch.cat([vector(text, "document") for text in (positive, *wrong)])
        logits = 20 * torch.cosine_similarity(vector(query, "query"), passages)
        loss -= logits.log_softmax(0)[0] / 6
    records = [dict(zip(("query", "pos", "neg"), row, strict=True)) for row in rows]
    line = first_step(base, records, "train.batch_size=6", *keys.split())
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert line["grad_norm"] == pytest.approx(gradient_norm(loss, model), rel=1e-3)


def test_the_metrics_match_scikit_learn_in_any_block_size(monkeypatch):
    monkeypatch.setattr(retrieval_metrics, "BLOCK_SCORES", 120)
    rng = np.random.default_rng(0)
    queries, passages = (rng.normal(size=(count, 8)) for count in (20, 40))
    queries, passages = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, passages))
    relevant = {n: set(rng.choice(40, n + 1, replace=False).tolist()) for n in range(20)}
    found = dict(score_queries(queries, passages, relevant, 0.05))
    for n, scores in enumerate(queries @ passages.T):
        truth = np.isin(np.arange(40), list(relevant[n]))
        hits = truth[np.argsort(-scores)]
        losses = [np.logaddexp.reduce([x, *20 * scores[~truth]]) - x for x in 20 * scores[truth]]
        assert found[n] == pytest.approx(
            {
                "ndcg_at_10": ndcg_score([truth], [scores], k=10),
                "recall_at_10": hits[:10].sum() / truth.sum(),
                "mrr": 1 / (1 + hits.argmax()),
                "loss": np.mean(losses),
            }
        )


def test_a_model_that_gives_all_texts_one_vector_scores_nothing():
    vectors = np.full((30, 4), 0.5, np.float32)
    ((_, metrics),) = score_queries(vectors, vectors, {0: {0, 1}}, 0.05)
    expected = {"ndcg_at_10": 0, "recall_at_10": 0, "mrr": 1 / 29, "loss": np.log(29)}
    assert metrics == pytest.approx(expected)


@pytest.mark.integration
def test_eval_and_predict_use_an_untrained_model_as_sentence_transformers_does(base):
    rows = [*TRIPLETS, TRIPLETS[0], TRIPLETS[0] | {"positive": "fine"}]
    path = write_jsonl("rows.jsonl", rows)
    model = SentenceTransformer(str(base), device="cpu")
    queries = [row["query"] for row in TRIPLETS]
    passages = sorted({row[key] for row in rows for key in ("positive", "negative")})
    scores = model.similarity(model.encode_query(queries), model.encode_document(passages))
    pairs = {(row["query"], row["positive"]) for row in rows}
    truth = [[(query, passage) in pairs for passage in passages] for query in queries]
    valid = succeed("eval", base, "--data", path, "--objective", "retrieval")
    assert valid["ndcg_at_10"] == pytest.approx(ndcg_score(truth, scores, k=10))
    assert (valid["queries"], valid["passages"]) == (4, 9)
    lines = pretrainer.predict(base, path, objective="retrieval")["text"].splitlines()
    for row, line in zip(rows, lines[1:], strict=True):
        columns = [passages.index(row[key]) for key in ("positive", "negative")]
        expected = scores[queries.index(row["query"]), columns].tolist()
        assert list(map(float, line.split())) == pytest.approx(expected, abs=1e-5)


@pytest.mark.integration
def test_a_base_that_cannot_be_reproduced_is_refused(bert):
    embedding_model(bert, modules.Dense(32, 8)).save("dense", create_model_card=False)
    message = refused(*task_args("retrieval", "run", "model.path=dense"))
    assert "a Dense module" in message and "objective.pooling=max" in message
    model = embedding_model(bert)
    model.prompts = {"query": "we saw [SEP] "}
    model.save("marked", create_model_card=False)
    assert "holds a special token" in refused(*task_args("retrieval", "other", "model.path=marked"))


@pytest.mark.integration
@pytest.mark.parametrize("model_type", ["llama", *thorough("gpt_neo")])
def test_a_causal_base_with_lora_and_dropout_resumes_and_exports_its_vectors(tokenizer, model_type):
    layers = {"attention_types": [[["global"], 2]]} if model_type == "gpt_neo" else {}
    random_hf_model(model_type, "base", tokenizer, **layers)
    keys = ["model.path=base", "model.lora=2", "model.dropout=0.1", "train.steps=3"]
    keys += ["train.batch_size=6", "train.micro_batch_size=4", "objective.query_prefix=query: "]
    succeed(*task_args("retrieval", "whole", *keys))
    succeed(*task_args("retrieval", "resumed", *keys, "train.stop_at=2"))
    succeed(*task_args("retrieval", "resumed", *keys))
    assert_same_run(Path("resumed"), Path("whole"))
    options = json.loads(Path("whole/model/pretrainer.json").read_text())["training"]["objective"]
    assert (options["pooling"], options["query_prefix"]) == ("last", "query: ")
    model = SentenceTransformer("whole/model", device="cpu")
    queries, passages = ([row[key] for row in TRIPLETS] for key in ("query", "positive"))
    expected = model.similarity_pairwise(
        model.encode_query(queries), model.encode_document(passages)
    )
    predictions = pretrainer.predict("whole", write_jsonl("rows.jsonl", TRIPLETS))["predictions"]
    assert [x["label"] for x in predictions] == pytest.approx(expected.tolist(), abs=1e-4)
