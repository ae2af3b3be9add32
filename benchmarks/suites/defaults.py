"""Attacks with their default options on the small models."""

from benchmarks.cells import Cell, CellCase
from benchmarks.formatting import NOT_MEASURED, format_cost, format_success, format_table
from benchmarks.models import MNIST, RESNET20
from benchmarks.store import ResultStore
from benchmarks.suite import Suite, Table

CELLS = [
    Cell(RESNET20, "linf", "12/255"),
    Cell(MNIST, "linf", "76/255"),
    Cell(MNIST, "linf", "0.3", "bayes", pixels="float"),
    Cell(RESNET20, "linf", "12/255", "square", access="scores"),
    *(Cell(RESNET20, "linf", "12/255", attack) for attack in ("rays", "adba", "dpattack")),
]


def render_defaults(store: ResultStore) -> str:
    rows = []
    for cell in CELLS:
        columns: list[object] = [NOT_MEASURED]
        if outcome := cell.load_outcome(store):
            columns = [outcome.attacked_count, format_success(outcome), format_cost(outcome)]
        rows.append([cell.attack_title, cell.setting_title, *columns])
    return format_table(["Attack", "Setting", "n", "Success %", "Mean cost"], rows)


SUITE = Suite(
    "Default options",
    [CellCase(cell, 1000) for cell in CELLS],
    [Table("Small models", "No attack is tuned here. The budget is 1000.", render_defaults)],
)
