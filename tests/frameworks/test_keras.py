"""Keras 3's fit, on its JAX backend."""

import keras
import numpy as np

import shmloader as sl


class Counter(keras.metrics.Sum):
    """The sum of the targets that it is shown."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true)


def test_fit_sees_each_sample_once_an_epoch_and_learns():
    x = np.random.default_rng(0).integers(-3, 4, size=(203, 2)).astype(np.float32)
    y = x @ np.array([[2], [-1]], np.float32)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse", metrics=[Counter(name="seen")])
    with (
        sl.Loader((x, y), batch_size=16, shuffle=True) as train,
        sl.Loader((x[:70], y[:70]), batch_size=16) as val,
    ):

        def validate(epoch, logs):
            scores = model.evaluate(val.forever(), steps=len(val), verbose=0, return_dict=True)
            logs.update({f"val_{name}": score for name, score in scores.items()})

        options = {"epochs": 3, "shuffle": False, "verbose": 0}
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=validate)]
        history = model.fit(
            train.forever(), steps_per_epoch=len(train), callbacks=callbacks, **options
        ).history
        predictions = model.predict(val.forever(), steps=len(val), verbose=0)
    assert history["seen"] == [y.sum()] * 3
    assert history["val_seen"] == [y[:70].sum()] * 3
    np.testing.assert_allclose(predictions, y[:70], atol=0.02)
