import numpy as np

SIGMOID_UFUNCS: dict[str, np.ufunc]
