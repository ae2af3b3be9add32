"""Plots of success rate against query count."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from benchmarks.formatting import NOT_MEASURED
from benchmarks.outcome import AttackOutcome

_ATTACK_COLORS = {
    "auto": "black",
    "bayes": "tab:red",
    "square": "tab:olive",
    "opt": "tab:blue",
    "sign-opt": "tab:green",
    "sign-opt-fft": "tab:purple",
    "boundary": "tab:gray",
    "hopskipjump": "tab:orange",
    "rays": "tab:brown",
    "adba": "tab:pink",
    "dpattack": "tab:cyan",
    "cgba": "navy",
    "gfcs": "gold",
}


def plot_success_curves(
    axes: Axes, title: str, outcomes_by_attack: Mapping[str, AttackOutcome | None]
) -> None:
    axes.set_title(title, fontsize=10)
    measured = {attack: outcome for attack, outcome in outcomes_by_attack.items() if outcome}
    if not measured:
        axes.text(0.5, 0.5, NOT_MEASURED, ha="center", color="gray", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    for attack, outcome in measured.items():
        queries = np.unique([1, *outcome.success_queries, outcome.budget])
        success_counts = outcome.success_queries.searchsorted(queries, "right")
        percent = 100 * success_counts / outcome.attacked_count
        label = f"{attack} (n = {outcome.attacked_count})"
        axes.step(queries, percent, where="post", color=_ATTACK_COLORS.get(attack), label=label)
    axes.set(xscale="log", xlabel="Queries", ylabel="Success %", ylim=(-2, 102))
    axes.grid(alpha=0.25)
    axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1)
