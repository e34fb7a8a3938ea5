"""A predictions file to metrics and a report."""

from catto_jax import files
from catto_jax.data.predictions import read_predictions
from catto_jax.options import EvaluateOptions
from catto_jax.reports.summary import Summary, figures, summarize


def evaluate(options: EvaluateOptions) -> Summary:
    outcomes, skipped = read_predictions(options.predictions, options.columns)
    summary = summarize(outcomes, options.bins) | ({"skipped": skipped} if skipped else {})
    if options.report:
        from catto_jax.reports.page import write_report  # Matplotlib is slow to import.

        left_out = {"skipped": "were skipped by `catto score`", "unlabelled": "have no label"}
        write_report(
            files.output_file(options.report, apart_from=options.predictions),
            title="Calibration report",
            notes=[
                f"{summary[k]} rows {why}, and are left out."
                for k, why in left_out.items()
                if k in summary
            ],
            evaluations={options.predictions: {"predictions": summary}},
            runs={},
        )
    return figures(summary)
