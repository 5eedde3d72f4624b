"""The catalog keeps its records from one look to the next, and still notices what has moved."""

from types import SimpleNamespace

import pytest
from torch import nn

from treadle.core.catalog import Catalog, Roots
from treadle.storage.checkpoint.encoding import check_storable


@pytest.fixture
def script():
    loss, kept = SimpleNamespace(teacher=nn.Linear(2, 2)), nn.ModuleDict()
    roots, catalog = Roots({"loss_fn": loss}, {}, {}, {"kept": kept}), Catalog(check_storable)

    def look():
        catalog.update(roots, choose_data=False)
        return catalog.records

    return SimpleNamespace(loss=loss, kept=kept, look=look)


def test_a_module_that_replaces_another_gets_a_record_of_its_own(script):
    first = script.look()
    script.loss.teacher = nn.Linear(2, 2)
    second = script.look()
    assert second["loss_fn.teacher"].holder.target is script.loss.teacher
    assert second["loss_fn"] is first["loss_fn"]


def test_a_module_that_moves_keeps_its_record(script):
    record = script.look()["loss_fn.teacher"]
    script.loss.others = [vars(script.loss).pop("teacher")]
    assert script.look()["loss_fn.others[0]"] is record


def test_a_module_that_joins_a_tracked_one_is_not_saved_twice(script):
    assert script.look()["loss_fn.teacher"].holder.saves_weights
    script.kept["teacher"] = script.loss.teacher
    assert not script.look()["loss_fn.teacher"].holder.saves_weights
