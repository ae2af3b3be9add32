"""Published results, as (success in percent, mean queries over successes).

Shukla, Sahu, Willmott and Kolter, "Simple and Efficient Hard Label Black-box Adversarial Attacks in
Low Query Budget Regimes", KDD 2021, and for Square, Andriushchenko, Croce, Flammarion and Hein,
"Square Attack: a query-efficient black-box adversarial attack via random search", ECCV 2020.
"""

from pinprick.threat import NormName

type PublishedResult = tuple[float, float | None]

# Columns: ResNet-50, Inception-v3, VGG16-bn.
TABLE_1: dict[str, list[PublishedResult]] = {
    "opt": [(5.73, 246.31), (2.87, 332.17), (7.53, 251.21)],
    "sign-opt": [(10.31, 660.37), (7.51, 706.3), (15.85, 666.87)],
    "bayes": [(67.48, 45.94), (44.29, 72.31), (78.47, 33.7)],
}

# Columns: MNIST, CIFAR-10, MNIST targeted, CIFAR-10 targeted.
TABLE_2: dict[str, list[PublishedResult]] = {
    "opt": [(2.91, 657.93), (12.55, 271.24), (0, None), (0, None)],
    "sign-opt": [(7.02, 682.36), (31.87, 679.39), (2.41, 975.67), (3.5, 937.65)],
    "bayes": [(90.35, 27.56), (70.38, 75.88), (26.23, 130.03), (48.93, 149.15)],
}

# One dict each for ResNet-50, Inception-v3 and VGG16-bn. Columns: L2 5, 10 and 20.
TABLE_3: list[dict[str, list[PublishedResult]]] = [
    {
        "boundary": [(8.52, 655.49), (15.39, 577.93), (26.97, 538.13)],
        "opt": [(7.64, 777.42), (15.84, 737.15), (32.53, 757.9)],
        "hopskipjump": [(6.99, 904.27), (14.76, 887.17), (28.37, 876.78)],
        "sign-opt": [(13.74, 843.43), (24.68, 848.28), (43.51, 858.11)],
        "sign-opt-fft": [(13.99, 919.14), (29.26, 906.3), (55.97, 902.82)],
        "bayes": [(20.1, 64.23), (37.15, 64.13), (66.67, 54.97)],
    },
    {
        "boundary": [(0.38, 998.67), (6.88, 588.24), (14.52, 531.06)],
        "opt": [(3, 820.79), (6.88, 673.71), (16.27, 722.75)],
        "hopskipjump": [(1.63, 878.54), (5.51, 882.48), (12.89, 887.8)],
        "sign-opt": [(7.13, 839.57), (14.26, 831.76), (22.78, 837.91)],
        "sign-opt-fft": [(7.13, 929.32), (15.39, 924.64), (34.79, 917.27)],
        "bayes": [(11.39, 109.65), (22.65, 65.66), (39.92, 68.86)],
    },
    {
        "boundary": [(11.23, 626.33), (21.27, 547.64), (39.37, 503.22)],
        "opt": [(11.09, 736.58), (21.79, 658.9), (43.86, 718.68)],
        "hopskipjump": [(10.3, 893.2), (21.53, 898.15), (40.82, 892.56)],
        "sign-opt": [(19.81, 841.05), (35.8, 843.68), (60.63, 857.71)],
        "sign-opt-fft": [(21.4, 916.81), (42.93, 910.89), (70.81, 907.93)],
        "bayes": [(24.04, 69.84), (43.46, 76.54), (71.99, 48.95)],
    },
]

# ResNet-50 at L2 20, by basis.
TABLE_4: dict[str, PublishedResult] = {
    "cosine": (64.38, 54.25),
    "sine": (63.74, 45.72),
    "fft": (66.67, 54.97),
    "normal": (33.33, 48.25),
}

# ResNet-50, by norm, radius and basis.
TABLE_5: dict[tuple[NormName, str, str], PublishedResult] = {
    ("linf", "0.05", "fft"): (59.16, 55.72),
    ("linf", "0.05", "nearest"): (67.48, 45.94),
    ("l2", "20", "fft"): (66.67, 54.97),
    ("l2", "20", "nearest"): (59.54, 50.71),
}

# Square on ResNet-50, by norm, radius and budget. The two smaller budgets were computed
# from the result files that the authors published.
SQUARE: dict[tuple[NormName, str, int], PublishedResult] = {
    ("linf", "0.05", 100): (82.3, None),
    ("linf", "0.05", 1000): (98.8, None),
    ("linf", "0.05", 10_000): (100, 73),
    ("l2", "5", 10_000): (99.3, 616),
}
SQUARE_MEDIANS = {"linf": 11, "l2": 170}
