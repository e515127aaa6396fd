"""Fit the minimax polynomials behind the compiled exp and log1p, and write their table.

Usage: python tools/fit_coefficients.py
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

OUTPUT_PATH = Path(__file__).parents[1] / "kernels/logit_kernels/backends/polynomials.py"
TERM_COUNTS = {"float64": (10, 7), "float32": (5, 3)}  # Each pair is for exp and for log1p.
GRID_SIZE = 2000
REMEZ_ITERATIONS = 8
HEADER = '''"""Constants of the compiled exp and log1p. Written by tools/fit_coefficients.py.

exp(r) = 1 + r + r² EXP(r) for |r| <= ln(2) / 2, and
log((1 + s) / (1 - s)) = 2 s + s³ LOG(s²) for |s| <= 3 - 2 sqrt(2).
Polynomials start at their highest power. LN2 is a short head and its remainder.
"""

CONSTANTS: dict[str, dict[str, tuple[float, ...]]] = {
'''


def fit_minimax_polynomial(
    target: Callable[[Any], Any], low: Any, high: Any, term_count: int
) -> tuple[list[Any], Any]:
    """Return the minimax polynomial of `target` on [low, high], and its maximum error.

    This is the Remez exchange algorithm on a Chebyshev grid.
    """
    last_index = GRID_SIZE - 1
    grid = [
        low + (high - low) * (1 - mp.cospi(mp.mpf(i) / last_index)) / 2 for i in range(GRID_SIZE)
    ]
    exact = [target(x) for x in grid]
    nodes = [round(i * last_index / term_count) for i in range(term_count + 1)]
    for _ in range(REMEZ_ITERATIONS):
        system = [
            [grid[node] ** power for power in reversed(range(term_count))] + [(-1) ** i]
            for i, node in enumerate(nodes)
        ]
        *polynomial, _ = mp.lu_solve(system, [exact[node] for node in nodes])
        errors = [mp.polyval(polynomial, x) - value for x, value in zip(grid, exact, strict=True)]
        crossings = [i for i in range(1, len(grid)) if errors[i - 1] * errors[i] < 0]
        lobes = zip([0, *crossings], [*crossings, len(grid)], strict=True)
        nodes = [max(range(*lobe), key=lambda i: abs(errors[i])) for lobe in lobes]
    return polynomial, max(map(abs, errors))


def compute_exp_remainder(r: Any) -> Any:
    return mp.hyp1f1(1, 3, r) / 2


def compute_log_remainder(s_squared: Any) -> Any:
    return mp.hyp2f1(1, 1.5, 2.5, s_squared) * 2 / 3


def format_entry(name: str, values: list[Any], dtype: str, comment: str = "") -> str:
    rounded = np.array([float(value) for value in values], dtype).tolist()
    lines = "".join(f"            {value!r},\n" for value in rounded)
    return f'        "{name}": ({comment}\n{lines}        ),\n'


def main() -> None:
    mp.mp.dps = 50
    margin = mp.mpf("1.001")  # Range reduction rounds, so an argument may exceed its interval.
    half_ln2 = mp.ln2 / 2 * margin
    max_s = (3 - 2 * mp.sqrt(2)) * margin
    text = HEADER
    for dtype, (exp_term_count, log_term_count) in TERM_COUNTS.items():
        exp, exp_error = fit_minimax_polynomial(
            compute_exp_remainder, -half_ln2, half_ln2, exp_term_count
        )
        log, log_error = fit_minimax_polynomial(
            compute_log_remainder, mp.mpf(0), max_s**2, log_term_count
        )
        # The head has so few bits that its product with an exponent is exact without an FMA.
        head_bits = np.finfo(dtype).nmant - np.finfo(dtype).nexp
        head = mp.floor(mp.ln2 * 2**head_bits) / 2**head_bits
        comment = "  # relative error of the fit: {:.1e}".format
        text += f'    "{dtype}": {{\n'
        text += format_entry(
            "EXP", exp, dtype, comment(float(exp_error * half_ln2**2 * mp.sqrt(2)))
        )
        text += format_entry("LOG", log, dtype, comment(float(log_error * max_s**2 / 2)))
        text += format_entry("LN2", [head, mp.ln2 - head], dtype)
        text += "    },\n"
    OUTPUT_PATH.write_text(text + "}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
