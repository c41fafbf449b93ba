import inspect

import tuner


def test_public_functions_have_signatures_and_docstrings():
    functions = [function for _, function in inspect.getmembers(tuner, inspect.isfunction)]
    assert tuner.figures in functions
    assert all(isinstance(inspect.signature(function), inspect.Signature) for function in functions)
    assert all(function.__doc__ for function in functions)
