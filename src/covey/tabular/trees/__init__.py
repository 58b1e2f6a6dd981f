"""Boosted trees: the model and its compiled loops. `methods.boosting` grows them."""
