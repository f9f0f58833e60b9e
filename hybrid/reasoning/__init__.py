"""Exact inference over a rule file.

`terms` translates the rules, `compiler` compiles them to sums and products for each class (`distribution`),
and `schedule` groups the sums into a few blocks. None of these imports torch. `circuit` evaluates the blocks
on tensors, for the Pyro `program` and for the `layer`.
"""
