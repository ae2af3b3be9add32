"""The only caller of the model. `pipeline` runs the stages in order."""
