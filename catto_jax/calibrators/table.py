"""Every calibration method, by the name that settings and files give it."""

from catto_jax.calibrators.confidence import Histogram, Isotonic, Platt
from catto_jax.calibrators.conformal import Conformal
from catto_jax.calibrators.decision import Decision
from catto_jax.calibrators.few_labels import FewLabels
from catto_jax.calibrators.label_free import LabelFree
from catto_jax.calibrators.method import Method
from catto_jax.calibrators.scaling import Dirichlet, Identity, Matrix, Temperature, Vector
from catto_jax.calibrators.scores import Logistic

METHODS: dict[str, Method] = {
    "temperature": Temperature(),
    "platt": Platt(),
    "histogram": Histogram(),
    "isotonic": Isotonic(),
    "vector": Vector(),
    "matrix": Matrix(),
    "dirichlet": Dirichlet(),
    "decision": Decision(),
    "kl": Temperature("reference"),
    "kl_vector": Vector("reference"),
    "kl_matrix": Matrix("reference"),
    "daca": Temperature("agreeing reference"),
    "daca_vector": Vector("agreeing reference"),
    "daca_matrix": Matrix("agreeing reference"),
    "label_free": LabelFree(),
    "few_labels": FewLabels(),
    "logistic": Logistic(),
    "conformal": Conformal(),
    "none": Identity(),
}
