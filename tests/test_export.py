import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.conformance.layers import PARENTS, SAMPLES
from tests.helpers import assert_close, normal, plain, rows, serve_without_tfops
from tfops import export_saved_model
from tfops.layers import PerStep, SequenceConv, SequencePool, SpectralNorm, TreeConv, TreePool

pytestmark = pytest.mark.usefixtures("op_by_op")

IDS = tf.ragged.constant([[1, 2, 3], [], [4, 0, 1, 2]])


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.tree = L.Embedding(5, 4), SequenceConv(4, 3), TreeConv(2)

    def build(self, input_shape):
        pass

    def call(self, inputs):
        return self.tree([self.conv(self.embed(inputs["ids"])), inputs["parents"]])


def signature(path):
    loaded = tf.saved_model.load(path)
    return lambda **inputs: loaded.signatures["serving_default"](**inputs)


@pytest.mark.slow
@pytest.mark.full
def test_mixed_inputs_lookups_and_subclassed_models(tmp_path):
    inputs = {
        "text": keras.Input((), dtype="string", name="text"),
        "labels": keras.Input((None,), dtype="string", ragged=True, name="labels"),
        "extra": keras.Input((2,), name="extra"),
    }
    vectorize = L.TextVectorization(ragged=True)
    vectorize.adapt(["the cat sat", "the dog"])
    words = SequenceConv(3, 2, strides=2)(L.Embedding(8, 4)(vectorize(inputs["text"])))
    nodes = L.Embedding(3, 2)(L.StringLookup(vocabulary=["a", "b"])(inputs["labels"]))
    joined = L.Concatenate()([SequencePool()(words), SequencePool()(nodes), inputs["extra"]])
    mixed = keras.Model(inputs, {"words": words, "score": L.Dense(1)(L.Dropout(0.5)(joined))})
    batch = {
        "text": tf.constant(["the dog sat down", ""]),
        "labels": tf.ragged.constant([["b"], ["a", "z"]]),
        "extra": tf.constant(normal(2, 2)),
    }
    tagger, trees = Tagger(), {"ids": IDS, "parents": PARENTS}
    expected = [mixed(batch), {"output_0": tagger(trees)}]

    export_saved_model(mixed, tmp_path / "mixed")
    export_saved_model(tagger, tmp_path / "tagger")

    def named(tensors):
        return {k: v for pair in tensors.items() for k, v in plain(*pair).items()}

    jobs = [(tmp_path / "mixed", named(batch)), (tmp_path / "tagger", named(trees))]
    for found, wanted in zip(
        serve_without_tfops(jobs, tmp_path), map(named, expected), strict=True
    ):
        assert found.keys() == wanted.keys()
        for name, value in wanted.items():
            assert_close(found[name], value)


def test_input_signature(tmp_path):
    model = keras.Sequential([L.Embedding(5, 4), SequencePool()])
    ids = tf.cast(IDS, "int64").with_row_splits_dtype("int32")
    expected = model(ids)
    spec = tf.RaggedTensorSpec([None, None], "int64", row_splits_dtype="int32")
    export_saved_model(model, tmp_path, input_signature=spec)
    inputs = plain("input_0", ids.with_row_splits_dtype("int64"))
    assert_close(signature(tmp_path)(**inputs)["output_0"], expected)


@pytest.mark.slow
@pytest.mark.full  # `test_serving.py` fine-tunes an export too
def test_a_reloaded_model_fine_tunes_with_the_right_gradients(tmp_path):
    x, parents = (
        keras.Input((None, 64), ragged=True),
        keras.Input((None,), dtype="int32", ragged=True),
    )
    y = SequenceConv(64, 3, activation="tanh")(x)
    y = SequenceConv(4, 2, padding_trainable=True)(y)
    y = SequencePool()(PerStep(L.Dense(4, trainable=False))(TreeConv(4)([y, parents])))
    model = keras.Model([x, parents], SpectralNorm(L.Dense(2))(y))
    export_saved_model(model, tmp_path)
    loaded, batch = tf.saved_model.load(tmp_path), [rows([3, 0, 4], 64), PARENTS]

    def gradients(call, variables):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(call(batch)))
        return tape.gradient(loss, list(variables))

    found = gradients(loaded.serve, loaded.trainable_variables)
    for pair in zip(found, gradients(model, model.trainable_variables), strict=True):
        assert_close(*pair)
    before = loaded.serve(batch)
    loaded.trainable_variables[0].assign_sub(found[0])
    assert np.abs(loaded.serve(batch) - before).max() > 1e-3


def test_dense_models_export_with_keras(tmp_path):
    model, x = SAMPLES[0].model(), SAMPLES[0].x
    model = keras.Sequential([keras.Input(x.shape[1:]), model, SpectralNorm(L.Conv2D(2, 2))])
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(x), model(x))


def test_malformed_row_splits_are_refused(tmp_path):
    x = keras.Input((None, None, 2), ragged=True, name="x")
    export_saved_model(keras.Model(x, L.Activation("relu")(x)), tmp_path)
    serve = signature(tmp_path)
    good = {"x_row_splits": [0, 2], "x_row_splits_1": [0, 1, 3]}
    for name in good:
        for splits in ([], [1, 2], [0, 4, 2], [0, 4, 3], [0, 9], [0, -1, 3], [0, 2**40]):
            given = {k: tf.constant(v, "int64") for k, v in {**good, name: splits}.items()}
            with pytest.raises(tf.errors.InvalidArgumentError, match="row splits of `x`"):
                serve(x_values=tf.ones([3, 2]), **given)


@pytest.mark.parametrize("failure", ["trace", "write", "move"])
def test_a_failed_export_leaves_the_earlier_one_whole(failure, tmp_path, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def new_model():
        return keras.Sequential([keras.Input((2,), name="x"), L.Dense(2)])

    target, real_save, real_rename, calls = (
        tmp_path / "model",
        tf.saved_model.save,
        tf.io.gfile.rename,
        [],
    )
    export_saved_model(new_model(), target)
    (target / "notes.txt").write_text("mine")
    before, model = contents(), new_model()

    def save(*arguments, **options):
        real_save(*arguments, **options)
        raise OSError("no space left")

    def rename(*arguments):
        calls.append(arguments)
        if len(calls) == 6:
            raise OSError("no space left")
        real_rename(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(
            *(
                (tf.saved_model, "save", save)
                if failure == "write"
                else (tf.io.gfile, "rename", rename)
            )
        )
        wrong = tf.TensorSpec([None, 3]) if failure == "trace" else None
        with pytest.raises(ValueError if failure == "trace" else OSError):
            export_saved_model(model, target, input_signature=wrong)
    assert contents() == before

    export_saved_model(model, target)
    assert_close(signature(target)(x=tf.ones([1, 2]))["output_0"], model(tf.ones([1, 2])))
    assert (target / "notes.txt").read_text() == "mine"


def test_bad_arguments(tmp_path):
    model = keras.Sequential([keras.Input((2,)), L.Dense(2)])
    (tmp_path / "variables").write_text("mine")
    with pytest.raises(ValueError, match="`model` must be a built Keras model"):
        export_saved_model(keras.Sequential([L.Dense(2)]), tmp_path / "new")
    with pytest.raises(TypeError, match="`input_signature` must hold"):
        export_saved_model(model, tmp_path / "new", input_signature=(None, 2))
    with pytest.raises(ValueError, match="`path` must be a directory"):
        export_saved_model(model, tmp_path / "variables")
    with pytest.raises(ValueError, match=r"`path` must not hold \['variables'\]"):
        export_saved_model(model, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_watching_server_never_sees_half_a_model_in_a_mount_point(tmp_path, monkeypatch):
    target, real_rename, seen = tmp_path / "model", tf.io.gfile.rename, []
    model = keras.Sequential([keras.Input((2,)), L.Dense(2)])

    def rename(source, destination):
        if not all(x.startswith(f"{target}/") for x in (source, destination)):
            raise OSError("Invalid cross-device link")
        real_rename(source, destination)
        seen.append([(target / name).exists() for name in ("saved_model.pb", "variables")])

    monkeypatch.setattr(tf.io.gfile, "rename", rename)
    export_saved_model(model, target)
    export_saved_model(model, target)
    assert [True, False] not in seen
    assert seen[-1] == [True, True]
    assert not list(target.glob(".*"))


def _pooled(*first):
    table = keras.initializers.Constant([[9], [1], [2], [3]])
    return keras.Sequential([*first, L.Embedding(4, 1, table), SequencePool("mean")])


@pytest.mark.parametrize("how", ["no_input", "reloaded", "clone"])
@pytest.mark.slow
def test_a_model_that_has_forgotten_its_ragged_input_exports_it(how, tmp_path):
    ids = tf.ragged.constant([[1, 2, 3, 1], [2]])
    if how == "clone":
        model = keras.models.clone_model(_pooled(keras.Input((None,), dtype="int32", ragged=True)))
    else:
        model = _pooled()
        model(ids)
    if how == "reloaded":
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    export_saved_model(model, tmp_path / "export")
    loaded = tf.saved_model.load(tmp_path / "export")
    assert_close(loaded.serve(ids), [[1.75], [2]])


@pytest.mark.slow
def test_dense_rows_that_were_never_ragged_stay_dense(tmp_path):
    export_saved_model(_pooled(keras.Input((None,), dtype="int32")), tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert list(loaded.signatures) == ["serving_default"]
    assert_close(loaded.serve(tf.constant([[1, 2]])), [[1.5]])


@pytest.mark.slow
def test_a_masked_model_takes_lengths_so_that_a_server_may_pad_with_anything(tmp_path):
    ids, x = keras.Input((None,), dtype="int32", name="ids"), keras.Input((None, 1), name="x")
    parents = keras.Input((None,), dtype="int32", name="parents")
    nodes = L.Embedding(4, 1, keras.initializers.Constant([[9], [1], [2], [3]]), mask_zero=True)(
        ids
    )
    outputs = [TreePool("mean")([nodes, parents]), SequencePool("mean")(L.Masking(-1.0)(x))]
    export_saved_model(keras.Model([ids, parents, x], outputs), tmp_path)
    given = {"ids": [[2, 3, 2]], "parents": [[-1, 0, 0]], "x": [[[4.0], [0.0], [4.0]]]}
    given |= {f"{name}_lengths": [2] for name in given}
    serve = tf.saved_model.load(tmp_path).signatures["serving_padded"]
    found = serve(**{name: tf.constant(x) for name, x in given.items()})
    assert_close([found["output_0"], found["output_1"]], [[[2.5]], [[2]]])
