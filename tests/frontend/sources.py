"""Loads a SOURCE that has one function."""

from toolchain.compiler.sources.load import load_functions, load_models


def load_source(*args, **kwargs):
    (program,) = load_functions(*args, **kwargs).values()
    return program


def load_model(*args, **kwargs):
    (model,) = load_models(*args, **kwargs).values()
    return model
