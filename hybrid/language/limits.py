"""Resource limits for a rule file together with its includes."""

MAX_BYTES = 10 * 2**20
MAX_RULES = 100_000
MAX_NESTING = 128
"""Maximum depth of brackets and of operators. Code that recurses over a formula relies on it."""
MAX_EXPONENT = 300
"""Maximum absolute decimal exponent. Numbers are exact, but each must also fit a float."""
MAX_DIGITS = 400
MAX_ORDERED_VALUES = 256
"""Maximum domain size of a variable compared with `<` or `>`, since the comparison is stored as a value list.
"""
MAX_CONTEXT_CASES, MAX_CONTEXT_DEPTH = 16_384, 32
"""Maximum number of cases in the expansion of one guard or claim, and of contexts that one case assigns."""
MAX_DIAGNOSTICS = 1000
