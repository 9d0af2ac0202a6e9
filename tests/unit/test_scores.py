"""From a model's outputs to scores and embeddings, compared with plain PyTorch."""

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision import transforms

from shoal.client import UsageError
from shoal.client.options import Options
from shoal.vision.kinds.classify import Classify, ClassifyParams
from shoal.vision.loaders.network import load_network
from shoal.vision.loaders.repository import is_timm_encoder
from shoal.vision.prepare.probes import probe_rows
from tests.support.models import Ending, Small, save_export, save_script
from tests.support.preparing import USUAL, answers_of, order, plain
from tests.support.records import prepared_model, ranking_of

SAVERS = {"m.pt": save_script, "m.pt2": save_export}


def results_for(outputs, top_k=5, **params):
    outputs = np.array(outputs, np.float32)
    kind = Classify(ClassifyParams(top_k, **params), prepared_model(classes=outputs.shape[1]))
    return [kind.result_of({"output": row}, None) for row in outputs]


def features_of(network):
    return np.stack([outputs["features"] for outputs in plain(network.run_normalised)])


def ranked(*arguments, **params):
    return [ranking_of(result) for result in results_for(*arguments, **params)]


def choose_activation(model, scores, threshold):
    kind = Classify(ClassifyParams(scores=scores, threshold=threshold), model)
    kind.check()
    return kind.activation


def test_one_output_gets_the_sigmoid_unless_it_is_wanted_raw():
    outputs = [[0], [-200], [np.log(3)], [116.47]]
    assert [row.scores[0] for row in ranked(outputs)] == pytest.approx([0.5, 0, 0.75, 1])
    assert ranked(outputs, scores="raw")[3].scores == pytest.approx([116.47])


def test_ranking_caps_top_k_breaks_ties_by_index_and_refuses_nan():
    good, bad = results_for([[0, 1, 1], [0, np.nan, 0]])
    good = ranking_of(good)
    assert good.classes == (1, 2, 0) and sum(good.scores) == pytest.approx(1)
    assert "not a finite number" in bad.error


def test_a_score_that_equals_the_threshold_is_kept():
    assert ranked([[0.7, 0.2]], scores="raw", threshold=0.7)[0].classes == (0,)


@given(
    st.lists(st.floats(-500, 500, width=32), min_size=2, max_size=8),
    st.sampled_from(["softmax", "sigmoid", "raw"]),
    st.floats(0, 1, width=32),
    st.integers(1, 9),
)
def test_rows_have_the_best_classes_that_reach_the_threshold(outputs, activation, threshold, top_k):
    values = torch.tensor(outputs)
    scores = {"softmax": values.softmax(0), "sigmoid": values.sigmoid(), "raw": values}[activation]
    (whole,) = ranked([outputs], top_k, scores=activation)
    assert list(whole.classes) == values.argsort(descending=True, stable=True)[:top_k].tolist()
    assert whole.scores == pytest.approx(scores[list(whole.classes)].tolist(), abs=1e-6)
    (cut,) = ranked([outputs], top_k, scores=activation, threshold=threshold)
    kept = [pair for pair in zip(whole.classes, whole.scores, strict=True) if pair[1] >= threshold]
    assert list(zip(cut.classes, cut.scores, strict=True)) == kept


ENDINGS = {
    "logits": (lambda logits: logits, None),
    "logits between 0 and 1": (lambda logits: logits / 100 + 0.5, None),
    "log softmax": (lambda logits: logits.log_softmax(1), None),
    "a scaled sigmoid": (lambda logits: 100 * logits.sigmoid(), None),
    "softmax": (lambda logits: logits.softmax(1), "softmax"),
    "a softmax written out": (lambda x: x.exp() / x.exp().sum(1, keepdim=True), "softmax"),
    "sigmoid": (torch.sigmoid, "sigmoid"),
    "a sigmoid written out": (lambda logits: 1 / (1 + (-logits).exp()), "sigmoid"),
    "an ensemble of sigmoids": (lambda x: (x.sigmoid() + (2 * x).sigmoid()) / 2, "sigmoid"),
    "a pooled sigmoid": (
        lambda x: nn.functional.avg_pool1d(x.sigmoid()[:, None], 2)[:, 0],
        "sigmoid",
    ),
    "a sigmoid that is no row": (lambda logits: logits.sigmoid()[:, 0], "sigmoid"),
    "sigmoid, then logits": (lambda logits: (logits.sigmoid(), logits), "sigmoid"),
}


@pytest.mark.parametrize("file", SAVERS)
@pytest.mark.parametrize("name", ENDINGS)
def test_a_models_own_final_activation_is_found(name, file, tmp_path):
    function, expected = ENDINGS[name]
    path = SAVERS[file](Ending(function), tmp_path / file, size=(32, 32))
    assert probe_rows(load_network(order(path).source)).final_activation == expected


@pytest.mark.parametrize(
    "function, classes", [(torch.sigmoid, 3), (torch.sigmoid, 1), (nn.Softmax(1), 3)]
)
def test_a_final_activation_is_not_applied_twice(prepare, tmp_path, function, classes):
    module = Ending(function, classes)
    answers = answers_of(prepare(save_script(module, tmp_path / "m.pt")).model)
    expected = plain(module).sort(descending=True).values
    np.testing.assert_allclose([answer.scores for answer in answers], expected, atol=1e-5)


def test_scores_that_are_asked_for_are_applied_once_or_refused():
    logits = prepared_model()
    own = prepared_model(gives_probabilities=True, final_activation="sigmoid")
    assert choose_activation(logits, "auto", None) == "softmax"
    assert choose_activation(logits, "sigmoid", 0.5) == "sigmoid"
    assert choose_activation(logits, "raw", -40) == choose_activation(own, "sigmoid", 0) == "raw"
    for model, scores, threshold, said in [
        (own, "softmax", None, "ends in a sigmoid"),
        (logits, "auto", 50, "from 0 to 1"),
        (prepared_model(classes=1), "softmax", None, "always 1"),
        (prepared_model(classes=0), "auto", 0.5, "need classes"),
    ]:
        with pytest.raises(ValueError, match=said):
            choose_activation(model, scores, threshold)


@pytest.mark.parametrize(
    "options", [{"top_k": None}, {"threshold": float("nan")}, {"threshold": "1"}, {"fit": "border"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match="--" + next(iter(options)).replace("_", "-")):
        Options(**options)


def padded(picture):
    scale = 64 / max(picture.size)
    small = transforms.Resize((round(picture.height * scale), round(picture.width * scale)))(
        picture
    )
    left, top = (64 - small.width) // 2, (64 - small.height) // 2
    margins = left, top, 64 - small.width - left, 64 - small.height - top
    return transforms.Pad(margins, tuple(round(255 * mean) for mean in USUAL.mean))(small)


@pytest.mark.parametrize("fit, step", [("squash", transforms.Resize((64, 64))), ("pad", padded)])
def test_a_model_gets_the_whole_image_as_it_was_trained(prepare, tmp_path, fit, step):
    module = Small()
    model = prepare(save_export(module, tmp_path / "m.pt2", (64, 64)), fit=fit).model
    steps = [step, transforms.ToTensor(), transforms.Normalize(USUAL.mean, USUAL.std)]
    expected = plain(module, transforms.Compose(steps)).softmax(1).topk(5).values
    np.testing.assert_allclose([row.scores for row in answers_of(model)], expected, atol=1e-5)


class Encoder(nn.Module):
    """A small vision transformer without a classifier, whose output `finish` makes."""

    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.body = timm.create_model("test_vit", num_classes=0, img_size=224, depth=1)
        self.projection = nn.Linear(self.body.num_features, 24, bias=False)
        self.finish = finish
        self.eval()

    def forward(self, images):
        return self.finish(self, self.body.forward_features(images))


ENCODERS = {
    "class token": lambda self, tokens: tokens[:, 0],
    "projection": lambda self, tokens: self.projection(tokens[:, 0]),
    "normalised": lambda self, tokens: nn.functional.normalize(self.projection(tokens.mean(1))),
    "rectified": lambda self, tokens: self.projection(tokens[:, 0]).relu(),
    "tokens, then pooled": lambda self, tokens: (tokens, tokens.mean(1)),
}


@pytest.mark.parametrize("file", SAVERS)
@pytest.mark.parametrize("name", ENCODERS)
def test_a_model_file_that_returns_an_embedding_gives_that(name, file, tmp_path):
    module = Encoder(ENCODERS[name])
    network = load_network(order(SAVERS[file](module, tmp_path / file), embeddings=True).source)
    expected = plain(module)
    assert not network.has_classifier
    expected = expected[1] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(features_of(network), expected, atol=1e-5)


@pytest.mark.parametrize("classes, options", [(7, {}), (40, {"scores": "softmax"})])
def test_a_head_without_a_bias_is_a_head_if_it_is_narrow_or_the_options_say_so(
    tmp_path, classes, options
):
    module = Ending(lambda logits: logits, classes)
    module.head.bias = None
    source = order(save_export(module, tmp_path / "m.pt2"), embeddings=True, **options).source
    network = load_network(source)
    assert network.has_classifier
    np.testing.assert_allclose(features_of(network), plain(module.body), atol=1e-5)


@pytest.mark.parametrize("file", SAVERS)
def test_such_a_model_is_converted_and_gives_no_labels(prepare, tmp_path, file):
    module = Encoder(ENCODERS["class token"])
    model = prepare(SAVERS[file](module, tmp_path / file), embeddings=True).model
    answers = answers_of(model)
    assert model.engine == "openvino" and not any(answer.classes for answer in answers)
    embeddings = [np.frombuffer(answer.embedding, "<f4") for answer in answers]
    np.testing.assert_allclose(embeddings, plain(module), atol=1e-4)


@pytest.mark.parametrize(
    "name, is_encoder",
    [
        ("vit_base_patch32_clip_224.openai", True),
        ("convnext_base.clip_laion2b", True),
        ("vitamin_small_224.datacomp1b_clip", True),
        ("vit_base_patch32_clip_224.openai_ft_in1k", False),
        ("resnet18.a1_in1k", False),
    ],
)
def test_timms_clip_encoders_are_told_from_classifiers(name, is_encoder):
    with torch.device("meta"):
        model = timm.create_model(name)
    assert is_timm_encoder(model.pretrained_cfg, model.num_classes) == is_encoder


@pytest.mark.slow
def test_a_clip_encoders_embedding_is_in_the_space_that_it_shares_with_text(tmp_path):
    name = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"
    module = timm.create_model(name).eval()
    torch.save(module.state_dict(), tmp_path / "w")
    network = load_network(order(f"timm:{name}", weights=tmp_path / "w", embeddings=True).source)
    assert not network.has_classifier
    np.testing.assert_allclose(features_of(network), plain(module), atol=1e-5)


def test_text_is_no_truth_value():
    with pytest.raises(UsageError, match="--overwrite must be true or false"):
        Options(overwrite="false")


def test_an_option_that_is_given_beats_an_added_models_even_at_its_default():
    added = {"scores": "sigmoid"}
    assert Options().with_defaults(added).scores == "sigmoid"
    assert Options(scores="auto").with_defaults(added).scores == "auto"
