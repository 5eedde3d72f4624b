"""Images and texts, from the value that is reported to the files that the history names."""

import io
import json

import numpy as np
import PIL.Image
import pytest

import treadle
from treadle import Image, Text
from treadle.cli.diff import compare
from treadle.metrics.media import as_files
from treadle.storage.fs.locations import as_location
from treadle.storage.rundir import media

COLOURS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


def pixels(content):
    return np.asarray(PIL.Image.open(io.BytesIO(content)))


def drawn(image):
    return pixels(as_files({"picture": image})["picture"][0].content)


def shown(directory):
    """By name and step, each text, or an image's first pixel."""
    run = as_location("directory", directory)

    def read(file):
        content = media.read(run, file)
        return content.decode() if file.endswith(".txt") else int(pixels(content).flat[0])

    return {
        name: {step: [*map(read, files)] for step, files in steps.items()}
        for name, steps in media.samples(run).items()
    }


def grey(value):
    return Image(np.full((2, 5), value, np.uint8))


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (COLOURS, {}, COLOURS),
        (COLOURS.transpose(2, 0, 1) / 255, {}, COLOURS),
        (COLOURS.astype(np.int64), {}, COLOURS),
        (PIL.Image.fromarray(COLOURS).quantize(256), {}, COLOURS),
        (COLOURS[None, ..., 0], {}, COLOURS[..., 0]),
        (COLOURS[:4, :4], {}, COLOURS[:4, :4]),
        (COLOURS[:4].transpose(2, 1, 0), {}, COLOURS[:4].transpose(1, 0, 2)),
        (COLOURS[:3].transpose(2, 0, 1), {"channels": "first"}, COLOURS[:3]),
        (np.array([[True, False]]), {}, [[255, 0]]),
        (np.array([[0.2, 0.4]]), {}, [[51, 102]]),
        (np.array([[-1, -0.6, 1]]), {}, [[0, 51, 255]]),
        (np.array([[0, 51.0, 255]]), {}, [[0, 51, 255]]),
        (np.array([[-3, -0.6, 2]]), {"limits": (-1, 1)}, [[0, 51, 255]]),
        (np.array([[np.nan, -np.inf, 0.2, np.inf]]), {}, [[0, 0, 51, 255]]),
    ],
)
def test_an_array_gives_the_picture_that_it_means(array, options, expected):
    assert np.array_equal(drawn(Image(array, **options)), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(np.zeros((3, 9, 3))), "channels='first'"),
        (lambda: Image(np.zeros((1, 9, 4))), "channels='first'"),
        (lambda: Image(np.zeros((8, 3, 9, 9))), "for each in batch"),
        (lambda: Image(np.zeros((8, 9, 9))), r"\(8, 9, 9\)"),
        (lambda: Image(np.zeros((0, 9))), r"\(0, 9\)"),
        (lambda: Image(np.zeros((9, 9), complex)), "real numbers"),
        (lambda: Image("cat.png"), "takes an array"),
        (lambda: Image(COLOURS, limits=(1, 1)), "rising"),
        (lambda: Image(np.broadcast_to(np.uint8(0), (6000, 6000))), "limit"),
        (lambda: Text(["a"]), "for each in strings"),
        (lambda: Text("a" * (2**20 + 1)), "limit"),
        (lambda: treadle.log("x", [Text("a"), 1]), "mixes"),
    ],
)
def test_what_has_no_one_picture_or_text_is_refused(make, message):
    with treadle.aggregate(), pytest.raises(treadle.UsageError, match=message):
        make()


def logging_run(directory, sinks=()):
    canvas = np.zeros((2, 5), np.uint8)

    def step(batch):
        canvas[:] = batch[0]
        return {"loss": 1.0, "seen": Image(canvas)}

    def measure(batch):
        return {"loss": 1.0, "odd": [Text(f"{each}") for each in batch if each % 2]}

    run = treadle.Run(
        treadle.Function(step, eval_fn=measure),
        treadle.Batches(np.arange(8), 2, micro_batch_size=1, shuffle=False),
        treadle.Batches(np.array([0, 2, 3, 5, 6, 8, 9]), 2),
        directory=directory,
        sinks=list(sinks),
    )
    run.on("start")(lambda run: run.step or treadle.log("hello", Text("hi")))
    run.on("step", every=2)(lambda run: treadle.log("pair", [grey(run.step), Text("caption")]))
    run.on("validation")(lambda run: treadle.log("told", {"story": Text(f"at {run.step}")}))
    return run


LOGGED = {
    "train/hello": {0: ["hi"]},
    "train/seen": {1: [0, 1], 2: [2, 3], 3: [4, 5], 4: [6, 7]},
    "train/pair": {2: [2, "caption"], 4: [4, "caption"]},
    "valid/odd": {2: ["3", "5", "9"], 4: ["3", "5", "9"]},
    "valid/told/story": {2: ["at 2"], 4: ["at 4"]},
}


@pytest.mark.parametrize("place", ["{}/run", "memory://{}/run"])
def test_samples_are_stored_by_name_and_step_and_a_redone_step_counts_once(tmp_path, place):
    directory = place.format(tmp_path)
    first = logging_run(directory)

    @first.on("step", every=3)
    def fail(run):
        treadle.log("lost", Text("only the first launch says this"))
        run.validate()
        raise KeyError

    options = {"steps": 4, "validate": treadle.every(steps=2), "checkpoint": treadle.every(steps=2)}
    with pytest.raises(KeyError):
        first.fit(**options)
    assert 3 in shown(directory)["valid/odd"]
    logging_run(directory).fit(**options)
    assert shown(directory) == LOGGED


def test_whoever_reads_numbers_gets_only_numbers(tmp_path):
    class Rows(treadle.Sink):
        def write(self, row):
            rows.append(row)

    rows = []
    for name in "ab":
        run = logging_run(tmp_path / name, [Rows(), treadle.Console("lines", every=1)])
        run.on("rows")(lambda run, new: rows.extend(new))
        run.fit(steps=4)
    assert len(rows) == 2 * 2 * (4 + 1)
    assert all(isinstance(value, int | float) for row in rows for value in row.values())
    assert compare(tmp_path / "a", tmp_path / "b").same
    last = json.loads(json.dumps(treadle.history(tmp_path / "a")))[-1]
    assert [(tmp_path / "a" / file).read_text() for file in last["valid/odd"]] == ["3", "5", "9"]


def test_a_save_between_two_handlers_keeps_what_the_first_has_logged(tmp_path):
    def launch(fails):
        run = treadle.Run(lambda batch: {}, treadle.Batches([0], 1), directory=tmp_path, sinks=[])

        @run.on("step")
        def first(run):
            treadle.log("x", Text("a long first text"))
            run.checkpoint()
            if fails:
                raise KeyError

        run.on("step")(lambda run: treadle.log("x", grey(7)))
        run.fit(steps=1)

    with pytest.raises(KeyError):
        launch(fails=True)
    assert "first text" not in next(tmp_path.glob("checkpoints/*/manifest.json")).read_text()
    launch(fails=False)
    assert shown(tmp_path) == {"train/x": {1: ["a long first text", 7]}}


def test_a_validation_keeps_1024_samples_of_a_name_and_says_if_there_were_more():
    def measure(count):
        learner = treadle.Function(lambda batch: {}, eval_fn=lambda b: {"x": [*map(Text, b)]})
        data = treadle.Batches([f"{each}" for each in range(count)], 100, collate=list)
        found = treadle.Run(learner, data, data, sinks=[]).validate().metrics["valid/x"]
        return [int(each.string) for each in found]

    assert measure(1024) == [*range(1024)]
    with pytest.warns(treadle.TreadleWarning, match="samples-left-out.*'valid/x'"):
        assert measure(1200) == [*range(1024)]


def test_a_file_that_is_missing_or_leads_out_of_the_run_is_not_read(tmp_path):
    logging_run(tmp_path / "run").fit(steps=2)
    found = media.samples(tmp_path / "run")
    picture, text = found["train/pair"][2]
    (tmp_path / "run" / picture).write_text("<svg>")
    (tmp_path / "run" / text).rename(tmp_path / "private")
    assert media.read(tmp_path / "run", text) is None
    (tmp_path / "run" / text).symlink_to(tmp_path / "private")
    assert [media.read(tmp_path / "run", each) for each in (picture, text)] == [None, None]
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "x": ["media/../../private"]}\n')
    assert media.samples(tmp_path / "run") == found


def test_two_processes_store_what_one_does_through_a_kill(launch, tmp_path):
    killed = launch.group(2, "samples.py", tmp_path / "run", 3)
    assert all(child.wait() for child in killed)
    launch.job(2, "samples.py", tmp_path / "run", 0)
    assert shown(tmp_path / "run") == LOGGED


def test_a_fold_may_return_its_samples(tmp_path):
    def train_fold(fold):
        return {"said": [Text("a")], "seen": grey(3)}

    (first,) = treadle.cross_validate(train_fold, [([0], [1])], directory=tmp_path).folds
    assert first["said"] == ["a"] and np.array_equal(first["seen"], np.full((2, 5), 3))
