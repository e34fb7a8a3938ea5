"""lm-polygraph's semantic entropy, by its own sampling and entailment, for generation.py.

Its packages import many models' libraries, so its modules are imported without them.
"""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock


def module(name: str) -> Any:
    if "lm_polygraph" not in sys.modules:
        (root,) = importlib.util.find_spec("lm_polygraph").submodule_search_locations
        for package in ("", "estimators", "stat_calculators", "utils"):
            empty = types.ModuleType(f"lm_polygraph.{package}".rstrip("."))
            empty.__path__ = [str(Path(root) / package)]
            sys.modules[empty.__name__] = empty
        unused = ("model_adapters", "utils.ensemble_utils.ensemble_generator", "utils.common")
        for each in ("openai", *(f"lm_polygraph.{x}" for x in unused)):
            sys.modules[each] = mock.MagicMock(polygraph_module_init=lambda f: f)
    return importlib.import_module(f"lm_polygraph.{name}")


def semantic_entropy(
    model: Any, tokenizer: Any, entailment: str, samples: int, new_tokens: int, stop: str
) -> Callable[[list[str]], Any]:
    """For a batch of questions. The greedy answers, which ours writes too, are left out."""
    import transformers

    judge = transformers.AutoModelForSequenceClassification.from_pretrained(entailment)
    judge.config.label2id = {name.upper(): i for name, i in judge.config.label2id.items()}
    nli = types.SimpleNamespace(deberta=judge, device="cpu", batch_size=10)  # As its `Deberta`.
    nli.deberta_tokenizer = transformers.AutoTokenizer.from_pretrained(entailment)
    how = module("utils.generation_parameters").GenerationParameters(top_k=0, stop_strings=[stop])
    whitebox = module("utils.model").WhiteboxModel(
        model, tokenizer, generation_parameters=how, instruct=True
    )
    stages = (
        module("stat_calculators.sample").SamplingGenerationCalculator(samples),
        module("stat_calculators.semantic_matrix").SemanticMatrixCalculator(nli),
        module("stat_calculators.semantic_classes").SemanticClassesCalculator(),
    )

    def entropies(questions: list[str]) -> Any:
        found: dict[str, Any] = {}
        for stage in stages:
            found |= stage(found, questions, whitebox, new_tokens)
        return module("estimators.semantic_entropy").SemanticEntropy()(found)

    return entropies
