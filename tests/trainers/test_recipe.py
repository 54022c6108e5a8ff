import pytest
import torch

from orchestrator.trainers.accelerate_engine import GPT
from orchestrator.trainers.corpus import Corpus
from orchestrator.trainers.recipe import Recipe


@pytest.mark.parametrize(("width", "layers", "seq"), [(8, 1, 16), (64, 3, 32)])
def test_the_reported_counts_are_the_models(width, layers, seq):
    recipe = Recipe(width=width, layers=layers, seq=seq)
    model = GPT(width=width, layers=layers, heads=2, seq=seq)
    total = sum(parameter.numel() for parameter in model.parameters())
    embeddings = model.tokens.weight.numel() + model.positions.weight.numel()
    assert (recipe.params, recipe.non_embedding_params) == (total, total - embeddings)


def test_the_model_cannot_see_later_tokens():
    model = GPT(width=8, layers=2, heads=2, seq=4)
    one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 200]]))
    torch.testing.assert_close(one[:3], other[:3])
    assert not torch.allclose(one[3], other[3])


def test_the_rate_warms_up_to_its_peak_and_decays_to_nearly_nothing():
    recipe = Recipe(tokens=100, batch=1, seq=1, lr=1.0)
    rates = [recipe.lr_at(step) for step in (1, 5, 53, 100)]
    assert rates == pytest.approx([0.2, 1.0, 0.5, 1 / 96])


def test_tokens_are_rounded_up_to_a_whole_step():
    assert Recipe(tokens=513, batch=16, seq=32).total_steps == 2


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    corpus = Corpus(Recipe())
    first, second = corpus.training_batch(1), corpus.training_batch(2)
    assert not first.equal(second)
    assert second.equal(Corpus(Recipe(width=64, tokens=10_000)).training_batch(2))
    assert not second.equal(Corpus(Recipe(seed=1)).training_batch(2))


def test_a_cooldown_falls_from_a_constant_rate():
    recipe = Recipe(tokens=100, batch=1, seq=1, lr=1.0, cooldown=24)
    rates = [recipe.lr_at(step) for step in (1, 20, 76, 77, 92)]
    assert rates == pytest.approx([0.05, 1.0, 1.0, 0.8, 0.2])


@pytest.mark.parametrize(
    ("changes", "continues"),
    [
        ({"tokens": 200}, True),
        ({"tokens": 60, "cooldown": 10}, True),
        ({"tokens": 60, "cooldown": 11}, False),
        ({"tokens": 50}, False),
        ({"cooldown": None}, False),
        ({"warmup": 5}, False),
        ({"seed": 1}, False),
    ],
)
def test_a_recipe_continues_only_a_run_that_it_would_have_trained_alike(changes, continues):
    trunk = {"tokens": 100, "batch": 1, "seq": 1, "cooldown": 0}
    assert Recipe(**trunk | changes).continues(Recipe(**trunk), step=50) is continues
