"""The solvers. solver.py chooses among them."""
