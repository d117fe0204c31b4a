"""`python -m tests.conformance.record`: write the golden models and signatures that are missing.

What is recorded already is a promise to users, so this never overwrites a model, and adds
only new optional arguments to a signature.
"""

import inspect
import json
from pathlib import Path

import keras
import numpy as np

import tfops
from tests.conformance.layers import PARENTS, RAGGED, SAMPLES, Sample
from tests.helpers import flat

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
SIGNATURES = GOLDEN.with_name("signatures.json")
TAGGER = Sample("tagger", lambda: tfops.layers.PerStep(keras.layers.Dense(3, "softmax")), RAGGED)
TAGS = abs(PARENTS)
# Each has its upgrade step in the changelog.
CHANGED_DEFAULTS = {
    "tfops.layers.SpectralNorm": ("power_iterations=1", "power_iterations=None"),
    "tfops.trees.from_tree_sitter": ("named_only=True", "named_only=False"),
}


def public():
    """Every public function and class, by its dotted name."""
    modules = (tfops, tfops.raw, tfops.layers, tfops.trees)
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


def signature(x):
    """The names, kinds and defaults of the parameters."""
    given = inspect.signature(x.__init__ if inspect.isclass(x) else x).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return str(inspect.Signature(bare))


def parameters(text):
    scope = {}
    exec(f"def function{text}: pass", scope)
    return list(inspect.signature(scope["function"]).parameters.values())


def upgraded(name, recorded):
    """A recorded signature, with the defaults that have changed since."""
    return recorded.replace(*CHANGED_DEFAULTS.get(name, ("", "")))


def keeps_working(old, new):
    """Whether `new` is the signature `old`, with at most some optional arguments added."""
    old, new = parameters(old), parameters(new)
    names = {p.name for p in old}
    added = [p for p in new if p.name not in names]

    def by_position(parameters):
        return [p for p in parameters if p.kind < p.KEYWORD_ONLY]

    return (
        # By their text, since `==` would take a default of 1 for True.
        [(str(p), p.kind) for p in new if p.name in names] == [(str(p), p.kind) for p in old]
        and all(p.default is not p.empty for p in added)
        and by_position(new)[: len(by_position(old))] == by_position(old)
    )


def results(sample, model):
    found = {"output": np.asarray(flat(model(sample.inputs())))}
    if sample.name == "tagger":
        found |= model.evaluate(sample.x, TAGS, verbose=0, return_dict=True)
    return found


if __name__ == "__main__":
    GOLDEN.mkdir(exist_ok=True)
    for sample in [*SAMPLES, TAGGER]:
        if not (path := GOLDEN / f"{sample}.keras").exists():
            keras.utils.set_random_seed(0)
            model = sample.model()
            if sample.name == "tagger":
                loss = tfops.PerStepLoss("sparse_categorical_crossentropy")
                model.compile("sgd", loss, metrics=[tfops.PerStepMetric("accuracy")])
                model.fit(sample.x, TAGS, verbose=0)
            model.save(path)
            np.savez(path.with_suffix(".npz"), x=flat(sample.x), **results(sample, model))
    recorded = json.loads(SIGNATURES.read_text()) if SIGNATURES.exists() else {}
    recorded = {name: upgraded(name, old) for name, old in recorded.items()}
    current = {name: signature(x) for name, x in public().items()}
    kept = {name: old for name, old in recorded.items() if not keeps_working(old, current[name])}
    SIGNATURES.write_text(json.dumps(recorded | current | kept, indent=2, sort_keys=True) + "\n")
