"""The console in a real Jupyter kernel."""

import re
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager

from tests.support.processes import TIMEOUT

CELLS = Path(__file__).parent / "scripts/cells.py"


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code in the kernel, and gives its outputs as (kind, content)."""
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "connection.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel(cwd=folder)
    client = manager.client()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=TIMEOUT)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [(message["msg_type"], message["content"]) for message in messages]

    try:
        client.start_channels()
        client.wait_for_ready(TIMEOUT)
        run(CELLS.read_text())
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def drawings(outputs):
    return [content for kind, content in outputs if kind.endswith("display_data")]


def bars(outputs):
    return sum(kind == "display_data" for kind, _ in outputs)


def text(outputs, stream="stdout"):
    return "".join(c["text"] for kind, c in outputs if kind == "stream" and c["name"] == stream)


def test_a_fit_shows_one_bar_and_plain_lines(cell):
    outputs = cell("make_run().fit(epochs=2);")
    assert bars(outputs) == len({d["transient"]["display_id"] for d in drawings(outputs)}) == 1
    assert '<progress value="400" max="400">' in drawings(outputs)[-1]["data"]["text/html"]
    assert re.findall(r"step (\d+)/400 .*valid/loss 1\n", text(outputs)) == ["200", "400"]
    assert len(text(outputs).splitlines()) < 6 and text(outputs, "stderr") == ""
    assert not re.search("[\x1b\r]", text(outputs))


def test_a_cells_stretches_share_a_bar_and_the_next_cell_gets_its_own(cell):
    outputs = cell("run = make_run()\nfor _ in range(150): run.train(1)")
    assert bars(outputs) == 1 and len(outputs) < 75
    assert drawings(outputs)[-1]["data"]["text/plain"].startswith("step 150/150")
    assert bars(cell("run.train(1);")) == 1


def test_a_metrics_name_stays_text_in_the_bar(cell):
    outputs = cell("make_run(lambda batch: {'<i>/loss': 1}).train(1);")
    assert "&lt;i&gt;/loss 1" in drawings(outputs)[-1]["data"]["text/html"]


def test_plain_lines_can_still_be_asked_for(cell):
    outputs = cell("make_run(sinks=[treadle.Console('lines', every=2)]).train(4);")
    assert bars(outputs) == 0 and re.findall(r"step (\d)/4", text(outputs, "stderr")) == ["2", "4"]


def test_an_interrupted_cell_saves_puts_the_handlers_back_and_can_be_run_again(cell):
    printed = [text(cell("fit_and_interrupt()")) for _ in range(2)]
    assert printed == ["interrupted 0 3 True\n", "3 5 True\n"]
