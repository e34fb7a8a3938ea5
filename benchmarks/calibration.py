"""`catto evaluate` on a million predictions, and the calibrators' fits beside netcal's.

See docs/speed.md. With `--time_fits` this file times one library, in that library's environment.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

MOST_SECONDS, MOST_GB = 30, 2
METHODS = ("temperature", "vector", "platt", "isotonic", "histogram")


def predictions(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The log-probabilities of an overconfident model of four options, and the labels."""
    rng = np.random.default_rng(0)
    true = rng.normal(size=(rows, 4)) * 1.3
    logits = true * 2.5 + [0.8, 0, -0.5, 0]
    logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return logits, (true + rng.gumbel(size=true.shape)).argmax(axis=1)


def time_evaluate(rows: int, suffix: str) -> dict:
    """The whole process with its default flags, so with every interval."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"predictions{suffix}")
        with path.open("w") as file:
            file.write("id,logit_a,logit_b,logit_c,logit_d,label\n" * (suffix == ".csv"))
            for i, (logits, label) in enumerate(zip(*predictions(rows), strict=True)):
                row = {"id": f"q{i}", "logits": logits.tolist(), "label": int(label)}
                cells = ",".join(map(str, [row["id"], *row["logits"], label]))
                print(cells if suffix == ".csv" else json.dumps(row), file=file)
        began = time.perf_counter()
        command = [sys.executable, "-m", "catto_jax", "evaluate", f"--predictions={path}"]
        child = subprocess.Popen(command, stdout=subprocess.PIPE)
        output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
        seconds, peak_gb = time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9
    if status or json.loads(output)["n"] != rows:
        sys.exit("catto evaluate failed")
    return {
        "seconds": seconds,
        "peak_gb": peak_gb,
        "met": seconds < MOST_SECONDS and peak_gb < MOST_GB,
    }


def fitter(library: str) -> Callable:
    if library == "catto":
        import jax

        from catto_jax import calibrators

        jax.config.update("jax_enable_x64", True)  # As `catto calibrate` computes.
        return lambda method, x, y: jax.block_until_ready(calibrators.fit(method, x, labels=y))
    from netcal import binning, scaling

    kinds = {"temperature": scaling.TemperatureScaling, "isotonic": binning.IsotonicRegression}
    kinds |= {"histogram": binning.HistogramBinning}
    return lambda method, x, y: kinds.get(method, scaling.LogisticCalibration)().fit(x, y)


def time_fits(library: str, rows: int) -> dict:
    """Seconds for the first fit, which holds our compile time, and for a second."""
    logits, labels = predictions(rows)
    classes = (logits if library == "catto" else np.exp(logits), labels)
    top = (np.exp(logits.max(axis=1)), (logits.argmax(axis=1) == labels) * 1)
    fit = fitter(library)

    def seconds(call: Callable) -> float:
        began = time.perf_counter()
        call()
        return round(time.perf_counter() - began, 3)

    calls = {m: functools.partial(fit, m, *(classes if m in METHODS[:2] else top)) for m in METHODS}
    return {method: [seconds(call), seconds(call)] for method, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", help="a Python with peers.txt installed")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--time_fits", choices=("catto", "netcal"))
    args = parser.parse_args()
    if args.time_fits:
        print(json.dumps(time_fits(args.time_fits, args.rows)))
        return

    def fits(python: str, library: str, rows: int) -> dict:
        command = [python, __file__, f"--time_fits={library}", f"--rows={rows}"]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    pythons = {"catto": sys.executable} | ({"netcal": args.peer_python} if args.peer_python else {})
    results = {"evaluate": {kind: time_evaluate(args.rows, kind) for kind in (".jsonl", ".csv")}}
    for rows in (args.rows // 100, args.rows):
        results[f"fits on {rows} rows"] = {k: fits(each, k, rows) for k, each in pythons.items()}
    print(json.dumps(results, indent=1))
    sys.exit(not all(each["met"] for each in results["evaluate"].values()))


if __name__ == "__main__":
    main()
