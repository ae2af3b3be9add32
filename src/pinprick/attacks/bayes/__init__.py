"""The Bayes attack: Bayesian optimization of a low-dimensional latent perturbation."""

from pinprick.attacks.bayes.search import bayes

__all__ = ["bayes"]
