"""Access to z3: encoding, solving, time budgets and minimal unsatisfiable cores."""
