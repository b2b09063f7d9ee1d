"""The stage that labels each document with its language, and removes unwanted languages."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pretrainer.core.errors import UserError, missing_extra
from pretrainer.core.files import file_digest, user_path
from pretrainer.curation.document import Document, Stage
from pretrainer.curation.filters.config import RuleKeys
from pretrainer.curation.filters.fasttext_model import (
    FastTextModel,
    import_fasttext,
    read_languages,
)
from pretrainer.curation.filters.langid_model import LangidModel
from pretrainer.curation.filters.language_codes import UNKNOWN, language_code

DEFAULT_MIN_SCORE = 0.3  # low, since close relatives such as Bosnian and Croatian share their score
MIN_CONFIDENT_SCORE = 0.5
SAMPLE_PIECES = 6
SAMPLE_PIECE_BYTES = 128
_BATCH_SIZE = 256
_PIECE = re.compile(rf"\S.{{0,{2 * SAMPLE_PIECE_BYTES}}}", re.DOTALL)
_HAN = re.compile("[\u3400-\u9fff]+")
# Models often take Traditional Chinese for one of these languages. Each has characters that
# Standard Chinese hardly uses, and at least one of them for so many Han characters.
_TELLTALES = {
    "ja": (re.compile("[ぁ-ゖァ-ヺｦ-ﾝ]"), 10),
    "ko": (re.compile("[가-힣]"), 10),
    "yue": (re.compile("[嘅咗喺唔佢哋嘢啲冇嚟嗰睇咁乜嚿噉]"), 50),
    "wuu": (re.compile("[搿侬儂呒嘸朆覅]|阿拉[^伯斯]|伊拉[^克]|[勒垃][拉浪海]|个辰光"), 100),
}


class LanguageStage(Stage):
    """Labels documents. It removes those outside `curate.languages`, or of no known language."""

    title = "Language"

    def __init__(self, keys: RuleKeys, removes_unknown: bool) -> None:
        self._path = user_path(keys.language_model).absolute() if keys.language_model else None
        if self._path:
            import_fasttext()
            known = read_languages(self._path)
            self.fingerprint, self.shared_paths = file_digest(self._path), (self._path,)
        else:
            self.fingerprint = _default_model_version()
            known = _load_default_model().languages if keys.languages else []
        self.wanted = _wanted_languages(keys.languages or (), known)
        self._min_score = keys.min_language_score
        rules = {}
        if removes_unknown or self.wanted or self._min_score != "auto":
            rules["unknown_language"] = "Its language could not be identified."
        if self.wanted:
            rules["language"] = "Its language is not one of `curate.languages`."
        self.rules = rules

    def __call__(self, documents: Sequence[Document]) -> None:
        model = _load_file(self._path, self.fingerprint) if self._path else _load_default_model()
        for start in range(0, len(documents), _BATCH_SIZE):
            batch = documents[start : start + _BATCH_SIZE]
            samples = [sample_text(document.text) for document in batch]
            predictions = model.predict(samples)
            for document, sample, scores in zip(batch, samples, predictions, strict=True):
                self._judge(document, _restore_chinese(sample, scores))

    def _judge(self, document: Document, scores: dict[str, float]) -> None:
        language = self._choose(scores)
        score = min(round(scores.get(language, 0.0), 3), 1.0)
        min_score = self._min_score
        if min_score == "auto":
            # A short text has a low score in any language, which is no reason to lose a wanted one.
            min_score = 0 if language in self.wanted else DEFAULT_MIN_SCORE
        document.language = language if score >= min_score else UNKNOWN
        document.language_score = score
        if not self.rules:
            return
        if language == UNKNOWN:
            document.remove("unknown_language", "it resembles no language")
        elif score < min_score:
            detail = f"its score for {language} is {score:g}; the minimum is {min_score:g}"
            document.remove("unknown_language", detail)
        elif self.wanted and language not in self.wanted:
            document.remove("language", f"it is in {language}, with a score of {score:g}")

    def _choose(self, scores: dict[str, float]) -> str:
        """Return the likeliest language. If the model is in doubt, prefer one that is wanted."""
        best = max(scores, key=scores.__getitem__, default=UNKNOWN)
        if self.wanted and scores.get(best, 0) < MIN_CONFIDENT_SCORE:
            close = [x for x in self.wanted if scores.get(x, -1) >= scores.get(best, 0) / 4]
            return max(close, key=scores.__getitem__, default=best)
        return best


def sample_text(text: str) -> str:
    """Return a bounded sample from all over a text, so that no menu or preface decides alone."""
    if len(text) > SAMPLE_PIECES * SAMPLE_PIECE_BYTES:
        pieces, stride = [], len(text) // SAMPLE_PIECES
        for index in range(SAMPLE_PIECES):
            start = index * stride + (stride - SAMPLE_PIECE_BYTES) // 2
            if found := _PIECE.search(text, start) or _PIECE.search(text):
                piece = " ".join(found[0].split()).encode(errors="ignore")
                pieces.append(piece[:SAMPLE_PIECE_BYTES])
        text = b" ".join(pieces).decode(errors="ignore")
    text = " ".join(text.split())
    return unicodedata.normalize("NFC", text.lower() if text.isupper() else text)


def _restore_chinese(sample: str, scores: dict[str, float]) -> dict[str, float]:
    """Give Chinese the scores of the languages whose own characters the sample lacks."""
    if suspects := [language for language in scores if language in _TELLTALES]:
        han = len("".join(_HAN.findall(sample)))
        for language in suspects:
            pattern, han_per_telltale = _TELLTALES[language]
            if len(pattern.findall(sample)) * han_per_telltale < han:
                scores["zh"] = scores.get("zh", 0) + scores.pop(language)
    return scores


def _wanted_languages(spellings: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    codes = sorted(set(known) - {UNKNOWN})
    for spelling in spellings:
        if language_code(spelling) not in codes:
            listed = ", ".join(codes) if len(codes) <= 200 else "such as " + ", ".join(codes[:20])
            raise UserError(
                f"curate.languages: the language model does not know {spelling!r}. Give an ISO 639 "
                f"code, such as en, zh or ja, or set curate.language_model. Its codes: {listed}."
            )
    return tuple(map(language_code, spellings))


def _default_model_version() -> str:
    try:
        version("langcodes")
        return f"py3langid {version('py3langid')}"
    except PackageNotFoundError:
        raise missing_extra("Identifying languages", "curate") from None


@lru_cache(maxsize=1)
def _load_default_model() -> LangidModel:
    return LangidModel()


@lru_cache(maxsize=1)
def _load_file(path: Path, digest: str) -> FastTextModel:
    """Load a model once in each process. The digest tells it from an earlier file of its name."""
    return FastTextModel(path)
