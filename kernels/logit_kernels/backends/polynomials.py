"""Constants of the compiled exp and log1p. Written by tools/fit_coefficients.py.

exp(r) = 1 + r + r² EXP(r) for |r| <= ln(2) / 2, and
log((1 + s) / (1 - s)) = 2 s + s³ LOG(s²) for |s| <= 3 - 2 sqrt(2).
Polynomials start at their highest power. LN2 is a short head and its remainder.
"""

CONSTANTS: dict[str, dict[str, tuple[float, ...]]] = {
    "float64": {
        "EXP": (  # relative error of the fit: 1.8e-17
            2.511015499624494e-08,
            2.7620202524619e-07,
            2.7557242057561766e-06,
            2.4801521055621276e-05,
            0.00019841269886838035,
            0.0013888888917368773,
            0.008333333333322127,
            0.04166666666662382,
            0.16666666666666674,
            0.5000000000000001,
        ),
        "LOG": (  # relative error of the fit: 4.6e-18
            0.1462045864821146,
            0.15331387273898597,
            0.18182899542777411,
            0.22222210985797375,
            0.2857142862693421,
            0.3999999999989726,
            0.666666666666667,
        ),
        "LN2": (
            0.693147180559663,
            2.8235290563031577e-13,
        ),
    },
    "float32": {
        "EXP": (  # relative error of the fit: 1.1e-08
            0.0013941217912361026,
            0.00836323481053114,
            0.04166637361049652,
            0.16666576266288757,
            0.5,
        ),
        "LOG": (  # relative error of the fit: 2.8e-09
            0.2958413064479828,
            0.39988672733306885,
            0.6666668653488159,
        ),
        "LN2": (
            0.693145751953125,
            1.428606765330187e-06,
        ),
    },
}
