"""Concurrent calls of every kind of pass, with pauses in which the pool's workers fall asleep.

`make sanitize` runs this under the thread sanitizer.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from numpy.testing import assert_equal

import logit_kernels as lk
from support.helpers import LAYOUTS, generate_arrays


def evaluate_objective(objective, theta):
    stack = [theta] * 3
    return objective.loss_and_gradient(theta), objective.hessian(theta), objective.gradient(stack)


def list_calls():
    calls = []
    for class_count in (None, 3):
        X, y, w, _, weights = generate_arrays(6000, 24, class_count, density=0.4)
        matrices = [convert(X) for convert in LAYOUTS.values()]
        matrices.append(lk.pack((4 * X).round()))
        for matrix in matrices:
            objective = lk.Objective(matrix, y, sample_weight=weights, n_classes=class_count)
            calls.append(partial(evaluate_objective, objective, w.ravel()))
            calls.append(partial(lk.score, matrix, w))
    return calls


def assert_repeatable(call):
    expected = call()
    for pause_seconds in (0, 0, 0.002, 0):
        time.sleep(pause_seconds)
        assert_equal(call(), expected)


def main():
    calls = list_calls()
    for caller_count in (1, 4):
        with ThreadPoolExecutor(caller_count) as executor:
            list(executor.map(assert_repeatable, calls * caller_count))
    print(f"{len(calls)} kinds of call agree")


if __name__ == "__main__":
    main()
