"""Writes what lm-polygraph and MAPIE give on tests/simulated.py's rows. Run it with `make golden`.

lm-polygraph's formulas need only NumPy. Its packages import many models' libraries, which would
clash with the other peers', so its modules are imported without them.
"""

import importlib
import importlib.metadata
import importlib.util
import json
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import simulated  # noqa: E402

LOGITS, LABELS = simulated.predictions()
EIGHT_B = HERE.parents[2] / "shared/data/mmlu_llama3_logits/cali_8B.csv"


def polygraph(name):
    if "lm_polygraph" not in sys.modules:
        (root,) = importlib.util.find_spec("lm_polygraph").submodule_search_locations
        for package in ("", "estimators", "ue_metrics", "stat_calculators"):
            empty = types.ModuleType(f"lm_polygraph.{package}".rstrip("."))
            empty.__path__ = [str(Path(root) / package)]
            sys.modules[empty.__name__] = empty
        for unused in ("", ".common", ".model"):
            sys.modules[f"lm_polygraph.utils{unused}"] = mock.Mock(
                polygraph_module_init=lambda f: f
            )
    return importlib.import_module(f"lm_polygraph.{name}")


def lm_polygraph():
    given = simulated.answers()
    stats = {
        "greedy_log_likelihoods": given["token_logps"],
        "greedy_sentence_similarity": given["similarities"],
        "sample_log_probs": given["sample_logps"],
        "sample_texts": [list(map(str, range(len(own)))) for own in given["sample_logps"]],
        "semantic_matrix_classes": given["supports"].astype(int),
        "entailment_id": 1,
    }
    classes = polygraph("stat_calculators.semantic_classes").SemanticClassesCalculator()
    stats |= classes(stats, [], None)
    entropy = polygraph("estimators.semantic_entropy").SemanticEntropy
    estimators = {
        "mean_token": polygraph("estimators.perplexity").Perplexity(),
        "sequence": polygraph("estimators.max_probability").MaximumSequenceProbability(),
        "cocoa": polygraph("estimators.cocoa").CocoaMSP(),
        "semantic_entropy": entropy(),
        "discrete_entropy": entropy(class_probability_estimation="frequency"),
    }
    confidence, correct = simulated.top(LOGITS, LABELS)
    area = polygraph("ue_metrics.pred_rej_area").PredictionRejectionArea(max_rejection=0.5)
    ratio = polygraph("ue_metrics.ue_metric")
    own, best = area(-confidence, correct), area(-correct, correct)
    return {
        "uncertainty": {name: each(stats).tolist() for name, each in estimators.items()},
        "classes": [
            [own[i] for i in range(len(own))]
            for own in stats["semantic_classes_entail"]["sample_to_class"].values()
        ],
        # It draws 1,000 random orders. Over all orders, their mean area is the accuracy.
        "prr": ratio.normalize_metric(own, best, ratio.get_random_scores(area, correct)),
        "prr_over_all_orders": ratio.normalize_metric(own, best, correct.mean()),
    }


def mapie():
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        def __init__(self, count):
            self.count, self.classes_ = count, np.arange(count)

        def fit(self, logits, labels):
            return self

        def predict_proba(self, logits):
            return simulated.softmax(logits)

        def predict(self, logits):
            return logits.argmax(axis=1)

    def predicted(logits, labels, fitting, new, coverage):
        model = SplitConformalClassifier(Given(logits.shape[1]), coverage, "lac", prefit=True)
        model.conformalize(logits[fitting], labels[fitting])
        return model.predict_set(logits[new])[1][..., 0]

    def sets(count, coverage):
        found = predicted(LOGITS, LABELS, slice(count), slice(-200, None), coverage)
        return ["".join(map(str, np.flatnonzero(each))) for each in found]

    table = np.loadtxt(EIGHT_B, str, delimiter=",", skiprows=1)
    real = table[:, 3:].astype(float), np.searchsorted([*"ABCD"], table[:, 2])
    orders = (np.random.RandomState(seed).permutation(len(table)) for seed in range(20))
    sizes = [predicted(*real, *np.split(order, [1000]), 0.9).sum(axis=1).mean() for order in orders]
    found = {f"{n},{share}": sets(n, share) for n, share in ((1000, 0.9), (60, 0.8), (99, 0.9))}
    return found | {"sizes_on_8b": sizes}


if __name__ == "__main__":
    for name, write in (("lm-polygraph", lm_polygraph), ("mapie", mapie)):
        found = {"version": importlib.metadata.version(name)} | write()
        (HERE / f"{name}.json").write_text(json.dumps(found) + "\n")
