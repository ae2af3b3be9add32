"""The search on each image: budget, candidates, verification and the best example."""
