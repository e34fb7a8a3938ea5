"""A predictions file to a calibrated one."""

from typing import Any

from catto_jax.predictions import calibrator_files
from catto_jax.predictions.reading import read_predictions
from catto_jax.predictions.settings import ApplySettings
from catto_jax.runtime import files


def apply(options: ApplySettings) -> dict[str, Any]:
    """Writes one line for each input row, in input order, with the row's other fields."""
    output = files.output_file(options.output, options.predictions, options.calibrator)
    stored = calibrator_files.load(options.calibrator)
    given = read_predictions(options.predictions, options.columns)
    files.write_jsonl(output, stored.lines(given, options.columns))
    skipped = len(given.skipped)
    result = {"output": str(output), "rows": len(given) + skipped, "skipped": skipped}
    if lacking := int((~given.has_confidence).sum()):
        result["no_confidence"] = lacking
    return result
