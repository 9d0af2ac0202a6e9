"""Which of int8's answers are computed again."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.client.run.calibration import int8_advice
from shoal.vision.close_calls import GAP_DEVIATIONS, measure_margins
from shoal.vision.kinds.classify import Classify, ClassifyParams
from shoal.vision.records import Margins
from tests.support.records import prepared_model

MARGINS = Margins(gap=1, log_odds=1, logit=0.5)
LOGITS = st.lists(st.floats(-8, 8, width=32), min_size=4, max_size=4).map(np.float32)
ERRORS = st.lists(st.floats(-0.49, 0.49), min_size=4, max_size=4).map(np.float32)


def classifier(ends_in=None, **params):
    own = {"gives_probabilities": True, "final_activation": ends_in} if ends_in else {}
    return Classify(ClassifyParams(**params), prepared_model(classes=4, **own))


@pytest.mark.parametrize("scores", ["softmax", "sigmoid", "raw"])
@given(LOGITS, ERRORS, st.floats(0.01, 0.99))
def test_errors_within_the_margins_change_no_row_that_is_kept(scores, logits, errors, threshold):
    kind = classifier(scores=scores, threshold=threshold, top_k=4)
    if not kind.is_close_call({"output": logits}, MARGINS):
        got, true = (kind.postprocess({"output": one}, None) for one in (logits, logits + errors))
        assert got.classes[:1] == true.classes[:1] and set(got.classes) == set(true.classes)


@pytest.mark.parametrize(
    "logits, threshold, is_close",
    [
        ([5, 4.5, 0, 0], None, True),
        ([5, 3, 0, 0], None, False),
        ([5, 3, 0, 0], 0.85, True),
        ([5, 3, 0, 0], 0.1, True),
        ([5, 3, 0, 0], 0.5, False),
        ([90, 0, 0, 0], 0.99, False),
        ([5, 3, 0, 0], 0, False),
    ],
)
def test_a_model_that_ends_in_a_softmax_makes_the_same_decisions(logits, threshold, is_close):
    logits = np.float32(logits)
    scores = np.exp(logits - logits.max()) / np.exp(logits - logits.max()).sum()
    for ending, output in ((None, logits), ("softmax", scores)):
        kind = classifier(ending, threshold=threshold)
        assert kind.is_close_call({"output": output}, MARGINS) == is_close


def test_the_margin_follows_the_error_and_is_wider_from_few_images():
    random = np.random.default_rng(0)
    expected, noise = 9 * random.normal(size=(400, 10)), random.normal(size=(400, 10))
    margin = measure_margins(expected + 0.1 * noise, expected).gap
    assert margin == pytest.approx(GAP_DEVIATIONS * 0.1 * 2**0.5, rel=0.15)
    assert measure_margins(expected[:2] + 0.1 * noise[:2], expected[:2]).gap > 1.5 * margin
    assert measure_margins(expected[:, :1], expected[:, :1]) == Margins(0, 0, 0)


@pytest.mark.parametrize(
    "saving_s, computed, rate, eta_s, is_advised",
    [
        (0.006, 1000, 100, 7200, True),
        (0.006, 1000, 100, 300, False),  # short
        (0.006, 10, 100, 7200, False),  # the rate is not known yet
        (0.006, 1000, 10, 7200, False),  # bound by decoding
        (0.006, 900_000, 100, 7200, False),  # starting again would cost more
        (0, 1000, 100, 7200, False),
    ],
)
def test_int8_is_advised_only_where_it_would_help(saving_s, computed, rate, eta_s, is_advised):
    advice = int8_advice(prepared_model(int8_saving_s=saving_s), computed, rate, eta_s, cores=2)
    assert ("--precision int8" in (advice or "")) == is_advised
