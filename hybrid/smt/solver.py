"""Wraps a z3 solver with a timeout and a memory limit."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from math import ceil
from typing import Any

import z3

from hybrid.smt.budget import MEMORY_LIMIT_MB, TimeBudget, UndecidedError

_MAX_TIMEOUT_MS = 2**32 - 1


@contextmanager
def _translate_z3_errors() -> Iterator[None]:
    try:
        yield
    except z3.Z3Exception as error:
        raise UndecidedError(f"z3 raised an error: {error}") from error


class Solver:
    """An incremental solver that reads SMT-LIB text.

    Args:
        script: The initial declarations and assertions.
        budget: Supplies the timeout of each check.
        reals: Whether to use z3's linear arithmetic solver instead of its SAT core.
    """

    def __init__(self, script: str, budget: TimeBudget, *, reals: bool = False) -> None:
        self._budget, self._uses_reals = budget, reals
        # z3's memory limit is process-wide, and includes solvers that await garbage collection.
        if z3.Z3_get_estimated_alloc_size() > MEMORY_LIMIT_MB * 2**20 / 4:
            gc.collect()
        self._context = context = z3.Context()  # private, to isolate threads and the caller's z3
        self._get_boolean = cache(lambda symbol: z3.Bool(symbol, context))
        self._get_declaration = cache(lambda symbol: z3.Bool(symbol, context).decl())
        self._scopes = [[script]]
        self._solver = self._build_solver()

    def add_script(self, script: str) -> None:
        """Adds the declarations and assertions of `script` to the current scope."""
        self._scopes[-1].append(script)
        self._solver.from_string(script)

    @contextmanager
    def push_scope(self, script: str) -> Iterator[None]:
        """Adds the assertions of `script` for the duration of the `with` block.

        Raises:
            UndecidedError: If z3 raises an error.
        """
        with _translate_z3_errors():
            self._solver.push()
        self._scopes.append([])
        try:
            self.add_script(script)
            yield
        finally:
            self._scopes.pop()
            with _translate_z3_errors():
                self._solver.pop()

    def is_satisfiable(self, assumptions: Sequence[str] = ()) -> bool:
        """Returns whether the assertions are satisfiable with each Boolean in `assumptions` true.

        Raises:
            UndecidedError: On a timeout, a z3 error or the result `unknown`.
        """
        self._solver.set("timeout", ceil(min(self._budget.get_remaining_seconds() * 1000, _MAX_TIMEOUT_MS)))
        # Uses the C API, because `z3.Solver.check` spends longer on each assumption than z3 does.
        literals = (z3.Ast * len(assumptions))(*[self._get_boolean(symbol).ast for symbol in assumptions])
        with _translate_z3_errors():
            result = z3.Z3_solver_check_assumptions(
                self._context.ref(), self._solver.solver, len(literals), literals
            )
        if result != z3.Z3_L_UNDEF:
            return bool(result == z3.Z3_L_TRUE)
        reason = self._solver.reason_unknown()
        if "timeout" in reason or "canceled" in reason:
            # The clauses that z3 learned during a long search would slow down later proofs.
            if self._budget.has_full_timeout:
                with _translate_z3_errors():
                    self._solver = self._build_solver()
            raise self._budget.record_timeout()
        raise UndecidedError(f"z3 returned unknown: {reason}")

    def get_unsat_core(self) -> list[str]:
        """Returns the assumptions in the core of the last check, which must have been unsatisfiable."""
        return [literal.decl().name() for literal in self._solver.unsat_core()]

    def get_boolean_model(self, choose_free_value: Callable[[], bool] = bool) -> Callable[[str], bool]:
        """Reads the Booleans in the model of the last check, which must have been satisfiable.

        Args:
            choose_free_value: Supplies the value of a symbol that the model leaves unassigned.

        Returns:
            A function from symbol to truth value.
        """
        model, context = self._solver.model(), self._context.ref()

        def is_true(symbol: str) -> bool:
            value: Any = z3.Z3_model_get_const_interp(context, model.model, self._get_declaration(symbol).ast)
            return z3.Z3_get_bool_value(context, value) == z3.Z3_L_TRUE if value else choose_free_value()

        return is_true

    def get_real_model(self) -> Callable[[str], Fraction]:
        """Returns a function from real symbol to exact value. The last check must have been satisfiable."""
        model = self._solver.model()
        return lambda symbol: Fraction(model.eval(z3.Real(symbol, self._context), True).as_string())

    def _build_solver(self) -> z3.Solver:
        context = self._context
        solver = z3.SimpleSolver(ctx=context) if self._uses_reals else z3.SolverFor("QF_FD", ctx=context)
        solver.set(max_memory=MEMORY_LIMIT_MB, ctrl_c=False)  # or z3 would swallow the interrupt
        for depth, scripts in enumerate(self._scopes):
            if depth:
                solver.push()
            solver.from_string("".join(scripts))
        return solver
