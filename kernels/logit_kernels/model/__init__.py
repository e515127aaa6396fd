"""The model: its family, the layout of its parameters, its penalty, and its Hessian."""
