"""Statistical inference: which coefficients the data determines, and their standard errors."""
