"""Frozen parameters are stored once per run, and every checkpoint still gives them back."""

import copy
import re
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import treadle
import treadle.torch
from treadle.storage.checkpoint import tensors

from tests.support.compare import (
    assert_same_run,
    assert_same_weights,
    checkpoints,
    contents,
    saved_steps,
)
from tests.support.models import classify, noisy

WIDTH = 256
BASE_BYTES = 4 * (4 * WIDTH + WIDTH + WIDTH * WIDTH + WIDTH)


class Adapted(nn.Module):
    """A large frozen base under a small head."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.base.requires_grad_(False)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x):
        return self.head(self.base(x))


def adapted(directory=None, *, model_seed=0, **options):
    return noisy(directory, model=Adapted(model_seed), **options)


def fit(run, steps, **options):
    return run.fit(steps=steps, checkpoint=treadle.every(steps=2), **options)


def shared(directory):
    return sorted((directory / "frozen").glob("*.safetensors"))


def disk_use(directory):
    return sum(map(len, contents(directory).values()))


def restored(start_from, **options):
    """A model that started with other weights, the frozen ones too."""
    return adapted(model_seed=1, start_from=start_from, **options)[1]


def nudge_base(run, model):
    """Move the base after every step, as a teacher's average is moved."""
    run.on("step")(lambda run: model.base[2].weight.data.mul_(0.99))


@pytest.fixture
def written(monkeypatch):
    """The names of the base's tensors, each time that one is written."""
    names, write = [], tensors.write

    def spy(path, arrays):
        names.extend(name for name in arrays if name.startswith("base."))
        write(path, arrays)

    monkeypatch.setattr(tensors, "write", spy)
    return names


def test_the_base_takes_room_once_however_many_checkpoints_there_are(tmp_path):
    run, model = adapted(tmp_path, keep=None)
    fit(run, 8)
    assert saved_steps(tmp_path) == [2, 4, 6, 8]
    assert BASE_BYTES < disk_use(tmp_path) < 1.5 * BASE_BYTES
    (file,) = shared(tmp_path)
    own = safetensors.torch.load_file(checkpoints(tmp_path)[-1] / "model.safetensors")
    assert sorted(own) == ["head.bias", "head.weight"]
    both = {**safetensors.torch.load_file(file), **own}
    torch.testing.assert_close(both, dict(model.state_dict()), rtol=0, atol=0)


def test_the_base_is_written_once_over_all_launches(tmp_path, written):
    for steps in (4, 8, 12):
        fit(adapted(tmp_path)[0], steps)
    assert sorted(written) == ["base.0.bias", "base.0.weight", "base.2.bias", "base.2.weight"]


def test_a_resume_takes_the_stored_base_and_ends_with_the_same_bits(tmp_path):
    unbroken, expected = adapted(tmp_path / "unbroken")
    fit(unbroken, 8)
    fit(adapted(tmp_path / "resumed")[0], 4)
    run, model = adapted(tmp_path / "resumed", model_seed=1)
    fit(run, 8)
    assert_same_weights(model, expected)
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


def test_a_few_frozen_values_stay_in_the_checkpoint(tmp_path):
    model = Adapted().requires_grad_(True)
    model.head.bias.requires_grad_(False)
    fit(noisy(tmp_path, model=model)[0], 2)
    assert shared(tmp_path) == []
    assert_same_weights(restored(treadle.weights(tmp_path)), model)


def test_a_checkpoint_at_a_path_of_its_own_needs_nothing_else(tmp_path):
    run, model = adapted(tmp_path / "run")
    fit(run, 2)
    run.checkpoint(tmp_path / "own")
    expected = copy.deepcopy(model)
    fit(run, 4)
    assert len(shared(tmp_path / "run")) == 1
    assert_same_weights(restored(tmp_path / "run"), model)
    shutil.rmtree(tmp_path / "run")
    assert_same_weights(restored(tmp_path / "own"), expected)
    plain = Adapted(seed=1)
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "own" / "model.safetensors"))
    assert_same_weights(plain, expected)


def test_a_moved_directory_resumes_without_writing_the_base_again(tmp_path, written):
    run, model = adapted(tmp_path / "before")
    fit(run, 4)
    written.clear()
    (tmp_path / "before").rename(tmp_path / "after")
    moved, again = adapted(tmp_path / "after", model_seed=1)
    assert_same_weights(again, model)
    assert fit(moved, 8).step == 8
    assert written == []


@pytest.mark.parametrize("only_weights", [False, True])
@pytest.mark.parametrize("where", ["old", "old/checkpoints/step-000000004", "link"])
def test_a_run_that_starts_from_another_gets_a_base_of_its_own(tmp_path, only_weights, where):
    old, expected = adapted(tmp_path / "old")
    fit(old, 4)
    (tmp_path / "link").symlink_to(checkpoints(tmp_path / "old")[-1])
    start = treadle.weights(tmp_path / where) if only_weights else tmp_path / where
    run, model = adapted(tmp_path / "new", model_seed=1, start_from=start)
    assert run.step == (0 if only_weights else 4)
    assert_same_weights(model, expected)
    fit(run, 6)
    shutil.rmtree(tmp_path / "old")
    assert_same_weights(restored(tmp_path / "new"), model)


def test_the_model_file_alone_is_refused_as_incomplete(tmp_path):
    fit(adapted(tmp_path)[0], 2)
    with pytest.raises(treadle.UsageError, match="base.0.weight is not stored"):
        restored(treadle.weights(checkpoints(tmp_path)[-1] / "model.safetensors"))


@pytest.mark.parametrize("changing", [False, True])
def test_best_weights_have_the_base_of_their_step(tmp_path, changing):
    def first_is_best(model, batch):
        return {"score": float(run.step)}

    run, model = adapted(tmp_path, keep=1, learner={"eval_fn": first_is_best})
    if changing:
        nudge_base(run, model)
    at = {}
    run.on("step")(lambda run: at.update({run.step: copy.deepcopy(model)}))
    fit(run, 12, best=treadle.minimize("valid/score"))
    assert saved_steps(tmp_path) == [4, 12]
    assert len(shared(tmp_path)) == (2 if changing else 1)
    with run.best_weights():
        assert_same_weights(model, at[4])
    assert_same_weights(model, at[12])


@pytest.mark.parametrize("stop", [2, 4, 6])
def test_a_base_that_is_unfrozen_on_the_way_resumes_exactly(tmp_path, stop):
    def launch(name, steps):
        run, model = adapted(tmp_path / name, keep=2)
        run.on("step", once=3)(lambda run: model.base.requires_grad_(True))
        fit(run, steps, validate=None)
        return model

    expected = launch("unbroken", 8)
    launch("resumed", stop)
    assert_same_weights(launch("resumed", 8), expected)
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")
    assert not torch.equal(expected.base[2].weight, Adapted().base[2].weight)


def test_the_shared_file_goes_with_the_last_checkpoint_from_before_unfreezing(tmp_path):
    run, model = adapted(tmp_path, keep=2)
    run.on("step", once=3)(lambda run: model.base.requires_grad_(True))
    fit(run, 4)
    assert (saved_steps(tmp_path), len(shared(tmp_path))) == ([2, 4], 1)
    fit(run, 6)
    assert (saved_steps(tmp_path), shared(tmp_path)) == ([4, 6], [])


def test_a_base_that_is_trained_between_two_checkpoints_is_stored_anew(tmp_path):
    run, model = adapted(tmp_path)
    fit(run, 2)
    model.base.requires_grad_(True)
    run.train(1)
    model.base.requires_grad_(False)
    fit(run, 4)
    assert_same_weights(restored(tmp_path), model)
    assert_same_weights(restored(checkpoints(tmp_path)[0]).base, Adapted().base)


def test_a_teacher_that_moves_through_data_is_right_in_every_checkpoint(tmp_path):
    run, model = adapted(tmp_path, keep=2)
    nudge_base(run, model)
    at = {}
    run.on("step")(lambda run: at.update({run.step: copy.deepcopy(model)}))
    fit(run, 8)
    assert (saved_steps(tmp_path), len(shared(tmp_path))) == ([6, 8], 2)
    for step, path in zip([6, 8], checkpoints(tmp_path), strict=True):
        assert_same_weights(restored(path), at[step])


def swap(data, one, other):
    data[[one, other]] = data[[other, one]]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.view(torch.int32)[100, 100].bitwise_xor_(1),
        lambda data: data[-1, -1].neg_(),
        lambda data: data.neg_(),
        lambda data: swap(data, 0, 1),
        lambda data: swap(data.T, 0, 2),
        lambda data: data.copy_(data.T.clone()),
    ],
    ids=["one bit", "the last value", "all signs", "rows", "columns", "transposed"],
)
def test_the_least_change_to_a_frozen_weight_is_saved(tmp_path, change):
    run, model = adapted(tmp_path)
    fit(run, 2)
    change(model.base[2].weight.data)
    fit(run, 4)
    assert_same_weights(restored(tmp_path), model)


def test_a_base_that_returns_to_old_values_leaves_every_checkpoint_sound(tmp_path):
    run, model = adapted(tmp_path)
    at = []
    for steps in (2, 4, 6):
        model.base[2].weight.data.neg_()
        fit(run, steps)
        at.append(copy.deepcopy(model))
    assert len(shared(tmp_path)) == 2
    for expected, path in zip(at, checkpoints(tmp_path), strict=True):
        assert_same_weights(restored(path), expected)


def test_tied_frozen_weights_are_stored_once_and_stay_tied(tmp_path):
    def tied(seed):
        model = Adapted(seed)
        model.base.append(nn.Linear(WIDTH, WIDTH, bias=False))
        model.base[3].weight = model.base[2].weight
        return noisy(tmp_path, model=model)

    run, model = tied(0)
    fit(run, 4)
    assert BASE_BYTES < disk_use(tmp_path) < 1.5 * BASE_BYTES
    again = tied(1)[1]
    assert_same_weights(again, model)
    assert again.base[3].weight is again.base[2].weight


def test_a_bfloat16_base_and_an_averaged_head_come_back(tmp_path):
    def mixed(model, batch):
        return classify(lambda x: model.head(model.base(x.bfloat16()).float()), batch)

    def launch(name, steps, seed=0):
        model = Adapted(seed)
        model.base.bfloat16()
        fit(noisy(tmp_path / name, model=model, loss_fn=mixed, learner={"ema": 0.5})[0], steps)
        return model

    launch("resumed", 4)
    assert_same_weights(launch("resumed", 8, seed=1), launch("unbroken", 8))
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")
    (file,) = shared(tmp_path / "resumed")
    assert file.stat().st_size < 0.6 * BASE_BYTES


def test_a_teacher_under_two_learners_is_stored_once(tmp_path):
    def launch(seed):
        models = {name: Adapted(seed) for name in "ab"}
        models["b"].base = models["a"].base
        learners = {
            name: treadle.torch.Learner(model, torch.optim.SGD(model.head.parameters()), classify)
            for name, model in models.items()
        }
        data = treadle.Batches((torch.ones(4, 4), torch.zeros(4).long()), 2)
        run = treadle.Run(treadle.Alternate(learners), data, directory=tmp_path, sinks=[])
        return run, nn.ModuleDict(models)

    run, models = launch(0)
    fit(run, 6)
    assert BASE_BYTES < disk_use(tmp_path) < 1.5 * BASE_BYTES
    assert_same_weights(launch(1)[1], models)


def test_unused_files_are_cleaned_up_and_the_users_are_left(tmp_path):
    fit(adapted(tmp_path)[0], 2)
    (used,) = shared(tmp_path)
    shutil.copy(used, used.with_stem("0" * 32))
    interrupted = used.with_name(f".{used.name}.0123456789ab.partial")
    interrupted.mkdir()
    (interrupted / used.name).write_bytes(b"half")
    mine = [used.with_name("notes.txt"), used.with_name("base.safetensors")]
    for path in mine:
        path.write_text("mine")
    fit(adapted(tmp_path)[0], 4)
    assert sorted(used.parent.iterdir()) == sorted([used, *mine])


def test_a_renamed_checkpoint_keeps_its_base(tmp_path):
    run, model = adapted(tmp_path, keep=1)
    nudge_base(run, model)
    fit(run, 2)
    expected, mine = copy.deepcopy(model), tmp_path / "checkpoints" / "mine"
    shutil.copytree(checkpoints(tmp_path)[0], mine)
    fit(run, 6)
    assert_same_weights(restored(mine), expected)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "has 1000 bytes"),
        (flip_a_bit, "does not match its checksum"),
    ],
    ids=["missing", "cut", "changed"],
)


@DAMAGE
def test_a_damaged_shared_file_is_named_and_nothing_changes(tmp_path, damage, problem):
    run, _ = adapted(tmp_path)
    fit(run, 4, best=treadle.minimize("valid/loss"))
    (file,) = shared(tmp_path)
    damage(file)
    before = contents(tmp_path)
    for attempt in (
        lambda: adapted(tmp_path),
        lambda: restored(checkpoints(tmp_path)[-1]),
        lambda: restored(treadle.weights(tmp_path)),
        lambda: run.best_weights().__enter__(),
    ):
        with pytest.raises(treadle.StorageError, match=re.escape(f"{file} {problem}")):
            attempt()
    assert contents(tmp_path) == before


@DAMAGE
def test_an_older_checkpoint_with_a_sound_base_is_used_instead(tmp_path, damage, problem):
    def launch():
        run, model = adapted(tmp_path)
        nudge_base(run, model)
        return run, model

    run, expected = launch()
    fit(run, 2)
    older = shared(tmp_path)
    fit(run, 4)
    (newer,) = set(shared(tmp_path)) - set(older)
    damage(newer)
    with pytest.warns(treadle.TreadleWarning, match=re.escape(f"{newer} {problem}")):
        run, _ = launch()
    assert run.step == 2
    fit(run, 4)
    assert_same_weights(restored(tmp_path), expected)


def test_a_shared_file_that_is_deleted_during_the_run_is_written_again(tmp_path):
    run, model = adapted(tmp_path)
    fit(run, 2)
    shutil.rmtree(tmp_path / "frozen")
    fit(run, 4)
    assert_same_weights(restored(tmp_path), model)


def test_a_checkpoint_copied_out_of_its_run_names_the_file_that_it_lacks(tmp_path):
    fit(adapted(tmp_path / "run")[0], 2)
    (file,) = shared(tmp_path / "run")
    copied = shutil.copytree(checkpoints(tmp_path / "run")[0], tmp_path / "some" / "where")
    # Two folders up is no run of its own, so nothing there is opened.
    shutil.copytree(file.parent, tmp_path / "frozen")
    with pytest.raises(treadle.StorageError, match=f"frozen/{file.name} is missing"):
        restored(copied)


def test_checkpoints_that_a_link_puts_on_another_disk_find_the_base(tmp_path):
    (tmp_path / "disk" / "checkpoints").mkdir(parents=True)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "checkpoints").symlink_to(tmp_path / "disk" / "checkpoints")
    run, model = adapted(tmp_path / "run")
    fit(run, 2)
    assert_same_weights(adapted(tmp_path / "run", model_seed=1)[1], model)
