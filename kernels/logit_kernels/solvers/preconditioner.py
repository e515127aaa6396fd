"""An approximate inverse Hessian, for the step solver that forms no Hessian."""

from ..backends.contract import Array
from ..tuning import DIAGONAL_DAMPING
from .hessian_operator import HessianOperator, invert_diagonal


class Preconditioner:
    """The inverse diagonal of `operator`, in the operator's centred coordinates.

    It cannot resolve nearly dependent columns. The certificate then fails, and the fit continues
    with a step solver that factorises them.
    """

    def __init__(self, operator: HessianOperator) -> None:
        self.operator = operator
        self.problem = operator.problem
        self.update_diagonal()

    def update_diagonal(self) -> None:
        problem = self.problem
        diagonal = self.operator.diagonal.copy()
        # Most directions of a wide problem have only the penalty's curvature. Scaling by the plain
        # diagonal would scatter that cluster of eigenvalues, so the diagonal is damped.
        problem.layout.get_coef(diagonal)[:] += problem.penalty.l2 * DIAGONAL_DAMPING
        self.inverse_diagonal = invert_diagonal(diagonal)

    def solve(self, residual: Array) -> Array:
        """Return Π M⁻¹ Πᵀ `residual`, where the projection Π removes any class shift."""
        null_space = self.problem.null_space
        step = null_space.project_slopes(residual, self.operator.means) * self.inverse_diagonal
        null_space.project_step(step, self.operator.means)
        return step
