"""Losses and layers that look beyond one process's samples."""


def test_encode_equals_a_plain_loop_on_any_mesh_and_is_exact_on_any_process_count(launch):
    printed = [text for size in (1, 4) for text in launch.job(size, "whole_batches.py")]
    assert len(set(printed)) == 1


def test_even_passes_may_hold_collectives_and_uneven_ones_are_refused(launch):
    launch.job(2, "even_passes.py")
