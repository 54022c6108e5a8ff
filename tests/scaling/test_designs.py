import pytest

from orchestrator.gpt import gpt_flops, gpt_params
from orchestrator.model.errors import InputError
from orchestrator.scaling import Shape, design, fit, grid, read_shapes
from tests.public_data import public
from tests.scaling.synthetic import TRUTH


@pytest.mark.parametrize(
    "options",
    [
        {"max_gpus": 1024},
        {"max_gpus": 200, "seq": 8192, "max_hours": 2},
        {"max_gpus": 4096, "gpu": "A100", "gpu_memory": 40, "sizes": 11, "max_hours": 0.1},
    ],
)
def test_every_row_obeys_megatrons_rules(options):
    for row in design([1e17, 3e18, 1e20, 3e21, 1e23], **options).itertuples():
        share = row.tensor_parallel * row.pipeline_parallel
        assert row.gpus % share == 0
        assert row.gpus <= options["max_gpus"]
        assert row.gpus <= 8 or row.gpus % 8 == 0
        assert row.global_batch_size % (row.micro_batch_size * row.gpus // share) == 0
        assert row.hidden_size % row.num_heads == 0
        assert row.num_heads % row.tensor_parallel == 0 == 8 % row.tensor_parallel
        assert row.num_layers % row.pipeline_parallel == 0
        assert 18 * row.params / share < options.get("gpu_memory", 80) * 1e9


def test_every_row_spends_its_budget():
    for row in design([3e18, 1e21], gpu="A100", mfu=0.5).itertuples():
        assert row.params == gpt_params(row.num_layers, row.hidden_size)
        assert row.tokens == row.train_iters * row.global_batch_size * row.seq_length
        assert 6 * row.params * row.tokens == pytest.approx(row.compute, rel=1e-3)
        flops = gpt_flops(row.num_layers, row.hidden_size) * row.tokens
        assert row.est_hours * 3600 * row.gpus * 156e12 == pytest.approx(flops, rel=0.01)


def test_a_run_gets_the_fewest_gpus_that_end_in_time():
    hours = design([1e20], max_hours=10).est_hours
    assert hours.between(5, 10).all()


def test_a_designed_sweep_brackets_every_minimum_and_pins_the_law_down():
    sheet = design([3e18, 1e19, 3e19])
    result = fit(sheet.assign(val_loss=TRUTH.loss(sheet.params, sheet.tokens)), resamples=50)
    assert len(sheet) == 21
    assert result.pinned
    for curve in result.curves:
        assert curve.minimum.params == pytest.approx(TRUTH.optimal_params(curve.budget), rel=0.02)


def test_the_users_shapes_are_taken_from_around_the_optimum():
    pythia = read_shapes(public("tables/arch_pythia.csv"))
    sheet = design([1e19], shapes=pythia, sizes=3)
    assert list(zip(sheet.num_layers, sheet.hidden_size, strict=True)) == [
        (6, 512),
        (24, 1024),
        (24, 2048),
    ]


def test_a_grid_has_every_combination():
    rows = grid({"lr": [1e-4, 3e-4], "seed": [0, 1]}).to_numpy().tolist()
    assert rows == [[1e-4, 0], [1e-4, 1], [3e-4, 0], [3e-4, 1]]


def test_a_grid_over_budgets_can_replace_the_learning_rate():
    sheet = design([3e18], sizes=3, axes={"lr": [1e-3, 2e-3], "seed": [0, 1]})
    assert len(sheet) == 12
    assert set(sheet.learning_rate) == {1e-3, 2e-3}
    assert "lr" not in sheet


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: design([1e9]), "1e9 FLOPs trains too few shapes"),
        (lambda: design([float("nan")]), "nan is not a budget"),
        (lambda: design([1e24], max_gpus=8), "cannot be split over 8 GPUs"),
        (lambda: design([1e19], gpu="abacus"), "abacus: its speed is not known"),
        (lambda: design([1e19], axes={"gpus": [1]}), "the budgets decide this column"),
        (lambda: Shape.parse("12x768"), "LAYERSxHIDDENxHEADS"),
        (lambda: Shape.parse("12x768x7"), "768 is not a multiple of 7 heads"),
        (lambda: grid(dict.fromkeys("abcdefg", range(10))), "10,000,000 rows"),
    ],
)
def test_what_cannot_be_designed_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
