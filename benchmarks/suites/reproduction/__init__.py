"""The Bayes paper and Square's ResNet-50 results, with float pixels and float32 models."""

from benchmarks.suite import Measurement, Suite
from benchmarks.suites.reproduction import figures
from benchmarks.suites.reproduction.cases import CASES
from benchmarks.suites.reproduction.tables import SUMMARIES, TABLES

SUITE = Suite(
    "Reproduction of published results",
    [*CASES, Measurement(figures.EXAMPLE_NAME, figures.find_example, "bayes")],
    TABLES,
    SUMMARIES,
    {
        "bayes-figure-1": figures.plot_example,
        "bayes-figure-2": figures.plot_imagenet_curves,
        "bayes-figure-3": figures.plot_small_model_curves,
    },
)
