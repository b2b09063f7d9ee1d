"""Under the default settings, short runs on real data learn as fast as the stored curves."""

import json
from pathlib import Path

import pytest

from record_loss_curves import CASES, CURVES, measure
from support import shared, with_thorough

pytestmark = pytest.mark.integration

# Other kernels move the losses by up to 0.02%, or 0.8% for mt. AdamW instead of Muon adds 7 to 10%.
TOLERANCE = {"lm": 0.01, "mlm": 0.01, "mt": 0.025}


@pytest.mark.parametrize("objective", with_thorough(CASES, ["mlm", "mt"]))
def test_the_defaults_follow_the_stored_curve(objective):
    stored = json.loads(CURVES.read_text(encoding="utf-8"))[objective]
    curve = measure(objective, shared(f"data/{CASES[objective][0]}"), Path("run"))
    hint = "If a default was changed on purpose, run: python scripts/record_loss_curves.py"
    assert (curve["steps"], curve["parameters"]) == (stored["steps"], stored["parameters"]), hint
    for key in ("training_loss", "validation_loss"):
        assert curve[key] == pytest.approx(stored[key], rel=TOLERANCE[objective]), hint
