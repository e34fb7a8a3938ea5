"""Writes what the named libraries give on tests/simulated.py's rows. Run it with `make golden`."""

import importlib.metadata
import json
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import simulated  # noqa: E402

LOGITS, LABELS = simulated.predictions()
PROBS = simulated.softmax(LOGITS)
CONFIDENCE, CORRECT = simulated.top(LOGITS, LABELS)
NEW_LOGITS, NEW_LABELS = simulated.predictions(12, seed=1)  # What calibrators are applied to.
NEW_PROBS = simulated.softmax(NEW_LOGITS)
NEW_CONFIDENCE = NEW_PROBS.max(axis=1)


def scikit_learn():
    from scipy.special import logit
    from sklearn import metrics
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.calibration import CalibratedClassifierCV, calibration_curve
    from sklearn.frozen import FrozenEstimator
    from sklearn.isotonic import IsotonicRegression
    from sklearn.linear_model import LogisticRegression

    class Given(ClassifierMixin, BaseEstimator):
        """A classifier whose scores are its input."""

        def fit(self, scores, labels):
            self.classes_ = np.unique(labels)
            return self

        def decision_function(self, scores):
            return scores.squeeze()

        predict = decision_function

    def calibrated(method, scores, labels, new):
        frozen = FrozenEstimator(Given().fit(scores, labels))
        return CalibratedClassifierCV(frozen, method=method).fit(scores, labels).predict_proba(new)

    isotonic = IsotonicRegression(out_of_bounds="clip")
    regression = LogisticRegression(C=np.inf, tol=1e-10, max_iter=10_000)
    log_odds, new_log_odds = logit(CONFIDENCE)[:, None], logit(NEW_CONFIDENCE)[:, None]
    accuracy, confidence = calibration_curve(CORRECT, CONFIDENCE, n_bins=10)
    return {
        "brier": metrics.brier_score_loss(LABELS, PROBS, scale_by_half=False),
        "top_brier": metrics.brier_score_loss(CORRECT, CONFIDENCE),
        "nll": metrics.log_loss(LABELS, PROBS),
        "auroc": metrics.roc_auc_score(CORRECT, CONFIDENCE),
        "auroc_with_ties": metrics.roc_auc_score(CORRECT, CONFIDENCE.round(1)),
        "reliability": [confidence, accuracy],
        "temperature": calibrated("temperature", LOGITS, LABELS, NEW_LOGITS),
        "platt": calibrated("sigmoid", log_odds, CORRECT, new_log_odds)[:, 1],
        "isotonic": isotonic.fit(CONFIDENCE, CORRECT).predict(NEW_CONFIDENCE),
        "isotonic_with_ties": isotonic.fit(CONFIDENCE.round(1), CORRECT).predict(NEW_CONFIDENCE),
        "matrix": regression.fit(LOGITS, LABELS).predict_proba(NEW_LOGITS),
    }


def netcal():
    from netcal.binning import HistogramBinning
    from netcal.metrics import ECE, MCE
    from netcal.scaling import LogisticCalibration, TemperatureScaling

    classes = [ECE(10).measure(PROBS[:, k], (k == LABELS) * 1) for k in range(PROBS.shape[1])]
    return {
        "ece": ECE(10).measure(PROBS, LABELS),
        "ece_in_15_bins": ECE(15).measure(PROBS, LABELS),
        "mce": MCE(10).measure(PROBS, LABELS),
        "adaptive_ece": ECE(10, equal_intervals=False).measure(PROBS, LABELS),
        "classwise_ece": np.mean(classes),
        "temperature": TemperatureScaling().fit(PROBS, LABELS).transform(NEW_PROBS),
        "vector": LogisticCalibration().fit(PROBS, LABELS).transform(NEW_PROBS),
        "histogram": HistogramBinning(10).fit(CONFIDENCE, CORRECT).transform(NEW_CONFIDENCE),
    }


def relplot():
    import relplot

    nearly_calibrated = simulated.top(*simulated.predictions(temperature=1, bias=(0, 0, 0, 0)))
    return {
        "smooth_ece": relplot.smECE(CONFIDENCE, CORRECT),
        "smooth_ece_when_calibrated": relplot.smECE(*nearly_calibrated),
        "ece": relplot.metrics.binnedECE(CONFIDENCE, CORRECT, nbins=10),
    }


def torchmetrics():
    import torch
    from torchmetrics.functional.classification import multiclass_calibration_error

    rows = torch.tensor(PROBS), torch.tensor(LABELS), PROBS.shape[1]
    return {
        "rms_ce": multiclass_calibration_error(*rows, n_bins=10, norm="l2").item(),
        "rms_ce_in_15_bins": multiclass_calibration_error(*rows, n_bins=15, norm="l2").item(),
    }


def dirichletcal():
    from dirichletcal.calib.fulldirichlet import FullDirichletCalibrator

    def calibrated(penalty):
        model = FullDirichletCalibrator(penalty, penalty, reg_norm=True, ref_row=False)
        return model.fit(PROBS, LABELS).predict_proba(NEW_PROBS)

    return {str(penalty): calibrated(penalty) for penalty in (0.001, 0.1, 10.0)}


if __name__ == "__main__":
    for library in sys.argv[1:]:
        values = globals()[library.replace("-", "_")]()
        lines = [f'"version": "{importlib.metadata.version(library)}"']
        lines += [f'"{k}": {json.dumps(np.round(v, 9).tolist())}' for k, v in values.items()]
        (HERE / f"{library}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
