"""Real checkpoints, by the values of their config.json and the names of their tensors in tests/fixtures/published/."""

import json
import math
import re
from pathlib import Path

import pytest

from pipeline.model.architecture import read_architecture
from pipeline.model.heads.mtp import read_mtp
from pipeline.model.quantization.methods import read_quantization
from pipeline.model.quantization.scheme import Scheme
from pipeline.model.tensor_files import text_model_name

FILES = sorted((Path(__file__).parents[2] / "fixtures" / "published").glob("*.json"))
PUBLISHED = {file.stem: json.loads(file.read_text()) for file in FILES}


def having(key):
    return [name for name, one in PUBLISHED.items() if key in one or key in one["config"]]


def stored_names(name):
    return {text_model_name(tensor) for tensor in PUBLISHED[name].get("tensors", ())}


def architecture_of(name):
    config = PUBLISHED[name]["config"]
    return read_architecture(config, None, {tensor.replace(".N.", ".0.") for tensor in stored_names(name)})


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_config_is_accepted_and_gives_the_known_shapes(name):
    config, model = PUBLISHED[name]["config"], architecture_of(name)
    assert len(model.layers) == config.get("text_config", config)["num_hidden_layers"]
    shapes = model.shapes()
    for tensor, shape in PUBLISHED[name].get("shapes", {}).items():
        assert shapes[text_model_name(tensor)] == tuple(shape)


@pytest.mark.parametrize("name", having("tensors"))
def test_the_stored_tensors_are_those_that_we_read_or_pass_over(name):
    model = architecture_of(name)
    read = {re.sub(r"\.\d+\.", ".N.", tensor) for tensor in model.shapes()}
    assert {tensor for tensor in stored_names(name) if not tensor.startswith(model.unused)} == read


@pytest.mark.parametrize("name", ["qwen3.5-0.8b", "qwen3.5-35b-a3b"])
def test_the_prediction_heads_tensors_have_names_that_we_read(name):
    """The second stores the head's experts one by one, and the model's stacked."""
    stored = {tensor.replace(".N.", ".0.") for tensor in stored_names(name)}
    of_head = {tensor for tensor in stored if tensor.startswith("mtp.")}
    assert set() < of_head <= read_mtp(PUBLISHED[name]["config"], None, stored).shapes().keys()


@pytest.mark.parametrize("name", having("total_size"))
def test_our_shapes_add_up_to_the_published_size(name):
    assert 2 * sum(map(math.prod, architecture_of(name).shapes().values())) == PUBLISHED[name]["total_size"]


@pytest.mark.parametrize("name", having("quantization_config"))
def test_a_quantised_form_has_its_known_scheme(name):
    found = read_quantization(PUBLISHED[name]["config"], architecture_of(name))
    assert found.schemes == [Scheme(**PUBLISHED[name]["scheme"])]
