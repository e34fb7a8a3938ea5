"""Writes the tables and the picture of docs/study_pairs.md, from study/results/pairs alone."""

import collections
import itertools
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from redraw import DOCS, RESULTS, START, Figures, Rows, cell, markdown, mean, with_tables

from catto_jax.reports.plots import COLOURS, plain
from catto_jax.runtime import files

PAGE = DOCS / "study_pairs.md"
MEASURES = {
    "agreed_won": "agreed pairs won",
    "others_won": "others won",
    "preference": "preference accuracy",
    "accuracy": "token accuracy",
    "mean_confidence": "confidence",
    "ece": "ECE",
    "brier": "Brier",
    "drift": "drift",
}
OF_QUESTIONS = {"accuracy": "accuracy"} | {x: MEASURES[x] for x in [*MEASURES][-4:]}
OF_TRACES = {
    "confidence_at_1": "one sample",
    "accuracy_of_greedy": "greedy",
    "confidence_at_4": "Confidence@4",
    "mean_confidence": "confidence",
    "ece": "ECE",
    "top_brier": "top Brier",
}
# How a run is called, by its flags that differ from dpo_pairs.cfg. Those up to "" name its kind.
NAMES = {
    "held_entropy_weight": "entropy term {}",
    "mean_entropy_weight": "mean entropy {}",
    "exact_kl_weight": "exact KL {}",
    "calibration": "CATTO, {}",
    "sft_weight": "cross-entropy {}",
    "weighted_dpo_weight": "agreement weights",
    "loss_type": "SimPO",
    "": "DPO",
    "beta": "β {}",
    "simpo_gamma": "γ {}",
    "calibration_weight": "λ {}",
    "margin_scale": "scale {}",
    "learning_rate": "rate {}",
    "max_steps": "{} updates",
    "match_confidence": "temperature",
}
DPO, RECOMMENDED = "DPO", "entropy term 5, β 0.5, temperature"
PLAIN = {"calibration": "none", "learning_rate": "0.0003", "max_steps": "20"}
AS_FILTERED = 0.9  # The agreed share of the polite pairs that are trained on.


def label(flags: Mapping[str, str]) -> str:
    own = {"calibration": "absolute"} | dict(flags)  # An outcome leaves out the defaults.
    own = {k: v for k, v in own.items() if k in NAMES and v not in (PLAIN.get(k), "0.0")}
    if "calibration" in own:
        own.setdefault("calibration_weight", "0.5")
    if "loss_type" in own:
        own.setdefault("simpo_gamma", "0.5")
    kinds = list(NAMES)[: list(NAMES).index("")]
    own |= {} if own.keys() & kinds else {"": ""}
    return ", ".join(
        text.format(own[k].removesuffix(".0")) for k, text in NAMES.items() if k in own
    )


def runs(*stages: str) -> Rows:
    """Each recipe's figures for each seed, after the starting model's."""
    start, seeds = {}, collections.defaultdict(list)
    for stage in stages:
        for path in sorted((RESULTS / "pairs" / stage).glob("outcomes/*.json")):
            outcome = files.read_json(path)
            start = outcome["context"]["start"]
            seeds[label(outcome["flags"])].append(outcome["measures"])
    return {START: [start]} | {name: seeds[name] for name in sorted(seeds, key=in_order)}


def of_set(name: str, *stages: str) -> Rows:
    """With each one's drift on that set."""
    found = {
        label: [{k.partition("/")[2]: v for k, v in x.items() if k.startswith(name)} for x in seeds]
        for label, seeds in runs(*stages).items()
    }
    (start,) = found.pop(START)
    for own in itertools.chain(*found.values()):
        own["drift"] = gap(own) - gap(start)
        own["sharpening"] = own["mean_confidence"] - start["mean_confidence"]
    return {START: [start]} | found


def rows(*stages: str, share: float | None = None) -> Rows:
    """`share` weighs the agreed pairs in the preference accuracy. By default all count alike."""
    found = of_set("held_out/", *stages)
    for own in itertools.chain(*[*found.values()][1:]):
        agreed = own["won_agreed_loss"] / own["agreed"]
        others, weight = own["won_others_loss"] / (1 - own["agreed"]), share or own["agreed"]
        own |= {"agreed_won": agreed, "others_won": others}
        own["preference"] = weight * agreed + (1 - weight) * others
    return found


def in_order(name: str) -> tuple[bool, list[str]]:
    """DPO first, and numbers by their size."""
    words = name.replace(",", "").split()
    return words[0] != DPO, [f"{float(x):012.6f}" if x[0].isdigit() else x for x in words]


def gap(figures: Figures) -> float:
    return figures["mean_confidence"] - figures["accuracy"]


def table(found: Rows, measures: Mapping[str, str] = MEASURES) -> str:
    lines = (
        [f"**{name}**" if name == RECOMMENDED else name, *(cell(seeds, key) for key in measures)]
        for name, seeds in found.items()
    )
    return markdown(["", *measures.values()], lines)


def lengths() -> str:
    def shown(seeds: list[Figures], key: str, form: str) -> str:
        return ", ".join(format(each[key], form) for each in seeds)

    lines = (
        [name, shown(seeds, "replies/mean_words", ".1f"), shown(seeds, "replies/cut", ".0f")]
        for name, seeds in runs("lengths").items()
    )
    return markdown(["", "words a reply", "replies cut"], lines)


def tests() -> dict[str, Rows]:
    return {
        "polite": rows("final", "final_matched", share=AS_FILTERED),
        "strong_weak": rows("strong_weak"),
        "ultrafeedback": rows("ultrafeedback"),
    }


def by_share() -> dict[int, list[Figures]]:
    stages = {30: "share_30", 60: "share_60", 90: "final"}
    return {share: rows(stage, share=share / 100)[DPO] for share, stage in stages.items()}


def page() -> str:
    screen = rows("screen", "screen_matched", share=AS_FILTERED)
    shares = {f"{share}% agreed": seeds for share, seeds in by_share().items()}
    shares["30% agreed, with the recipe"] = rows("share_30", share=0.3)[RECOMMENDED]
    tables = {"screen": table(screen), "shares": table({START: tests()["polite"][START]} | shares)}
    tables |= {
        "large": table(rows("large", share=AS_FILTERED)),
        "questions": table(of_set("mmlu/", "large"), OF_QUESTIONS),
        "traces": table(of_set("reviews/", "traces"), OF_TRACES),
        "lengths": lengths(),
    }
    return with_tables(PAGE, tables | {name: table(found) for name, found in tests().items()})


def kind(name: str) -> str:
    first = name.split(",")[0].rstrip("0123456789. ")
    first = "DPO and its brakes" if first == DPO else first.replace("mean entropy", "entropy term")
    return f"{first}, then the temperature" if name.endswith("temperature") else first


def draw_learning(axes: Axes, found: Rows, learning: str, kinds: list[str]) -> None:
    for name, seeds in found.items():
        if name != START:
            turn, colour = divmod(kinds.index(kind(name)), len(COLOURS))
            style = {"color": COLOURS[colour], "marker": "os"[turn], "label": kind(name)}
            if name == RECOMMENDED:
                style = {"color": "black", "marker": "*", "label": "recommended", "zorder": 3}
            axes.scatter(*([x[key] for x in seeds] for key in (learning, "drift")), 30, **style)
    axes.axhline(0, color="#bbbbbb", lw=1, zorder=0)
    axes.set(xlabel=MEASURES[learning], ylabel="drift")


def draw_shares(axes: Axes) -> None:
    shares = by_share()
    for key, name, colour in (("sharpening", "confidence", "grey"), ("drift", "drift", "black")):
        axes.plot([*shares], [mean(x, key) for x in shares.values()], color=colour, label=name)
        for share, seeds in shares.items():
            axes.scatter([share] * len(seeds), [x[key] for x in seeds], 22, colour)
    axes.axhline(0, color="#bbbbbb", lw=1, zorder=0)
    axes.set(xlabel="agreed training pairs, %", ylabel="rise", title="Plain DPO on polite pairs")
    axes.legend(frameon=False)


def picture() -> Figure:
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    first, *others = map(plain, figure.subplots(2, 2).ravel())
    draw_shares(first)
    panels = {
        "Polite pairs: the screen": rows("screen", "screen_matched"),
        "Polite pairs: test": tests()["polite"],
        "Strong against weak: test": tests()["strong_weak"],
    }
    names = (name for found in panels.values() for name in found if name != START)
    kinds = list(dict.fromkeys(map(kind, names)))
    for axes, (title, found) in zip(others, panels.items(), strict=True):
        draw_learning(axes, found, "others_won" if "Polite" in title else "preference", kinds)
        axes.set_title(title)
    handles, texts = others[0].get_legend_handles_labels()
    drawn = dict(zip(texts, handles, strict=True))
    figure.legend(drawn.values(), drawn, loc="outside right center", frameon=False)
    return figure


if __name__ == "__main__":
    files.write_text(PAGE, page())
    picture().savefig(PAGE.with_suffix(".png"), dpi=130)
