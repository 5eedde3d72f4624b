"""Keras's `fit`, on its PyTorch back end, which shares the others' data and process groups."""

import math

import keras
import numpy as np
from keras.callbacks import BackupAndRestore, LambdaCallback
from torch.utils.data import default_collate

from benchmarks.correctness import problem

_SEED = "`set_random_seed(epoch)` at the start of each epoch"
OPT_INS = {
    "resume": f'`save_freq="epoch"`, so that the broken epoch is done again, and {_SEED}',
    "validate": _SEED,
    "cut": "`double_checkpoint=True`",
    "bit": "`double_checkpoint=True`",
}


class Batches(keras.utils.PyDataset):
    """The kind of data that Keras deals out to processes itself."""

    def __init__(self, samples, size, shuffle=False):
        super().__init__()
        self.samples, self.size, self.shuffle = samples, size, shuffle
        self.order = np.arange(len(samples))

    def __len__(self):
        return math.ceil(len(self.samples) / self.size)

    def __getitem__(self, index):
        rows = self.order[index * self.size : (index + 1) * self.size]
        return tuple(each.numpy() for each in default_collate([self.samples[row] for row in rows]))

    def on_epoch_begin(self):
        if self.shuffle:
            self.order = np.random.permutation(len(self.samples))


def join():
    keras.distribution.initialize()
    keras.distribution.set_distribution(keras.distribution.DataParallel())


def network(noisy=False):
    layers = [
        keras.layers.Dense(16, "tanh"),
        keras.layers.Dropout(problem.DROPOUT * noisy),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.set_weights([each.T for each in problem.weights(problem.network())])
    model.compile(keras.optimizers.SGD(problem.RATE, momentum=0.9), "mse")
    return model


def weights(model):
    return [each.T.copy() for each in model.get_weights()]


def train(job, after_step):
    if job.processes > 1:
        join()
    keras.utils.set_random_seed(0)
    model = network(job.noisy)
    callbacks = [LambdaCallback(on_train_batch_end=lambda *_, **__: after_step(weights(model)))]
    if job.careful:
        callbacks.append(
            LambdaCallback(lambda epoch, logs=None: keras.utils.set_random_seed(epoch))
        )
    if job.save_every:
        by_epoch = job.careful or job.save_every == problem.STEPS_PER_EPOCH
        frequency = "epoch" if by_epoch else job.save_every
        callbacks.append(BackupAndRestore(job.directory, frequency, double_checkpoint=job.careful))
    points = problem.Points(problem.SAMPLES, job.noisy)
    model.fit(
        Batches(points, problem.BATCH // job.processes, shuffle=True),
        epochs=problem.EPOCHS,
        shuffle=False,
        validation_data=job.validate_every and Batches(problem.VALID, problem.VALID_BATCH),
        validation_freq=job.validate_every or 1,
        callbacks=callbacks,
        verbose=0,
    )
    return weights(model)


def validate(careful):
    join()
    return network().evaluate(Batches(problem.VALID, problem.VALID_BATCH), verbose=0)


def accumulate(careful):
    model = keras.Sequential([keras.Input((None,), dtype="int64"), keras.layers.Embedding(10, 10)])
    model.set_weights(problem.weights(problem.bigram()))
    model.compile(
        keras.optimizers.SGD(problem.RATE, momentum=0.9, gradient_accumulation_steps=2),
        keras.losses.SparseCategoricalCrossentropy(True, ignore_class=problem.IGNORED),
    )
    model.fit(Batches(problem.TOKENS, 1), shuffle=False, verbose=0)
    return model.get_weights()
