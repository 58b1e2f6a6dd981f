"""Optimizers, steps and models in the words with which their user made them."""
