"""Value range analysis: the ranges of integer expressions, and proofs of conditions on them.

A proof tries the cheapest method first: interval arithmetic, then elimination over linear facts (both in `prover`),
then an isl emptiness test (in `path_facts`). The facts come from one of two stores: `FlowFacts`, which a pass
updates while it traverses finished IR, or `PathFacts`, which a front end updates while it emits IR.
"""
