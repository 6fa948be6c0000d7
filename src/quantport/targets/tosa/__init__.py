"""The `tosa` target: the IR as TOSA 1.0, run by Arm's reference model.

`operator_rules` and `expression_rules` rewrite a graph, bit for bit, into the part of the IR that
TOSA has. `translate` writes that part out through `writer`, and `engine` runs the result.
"""

from quantport.targets.tosa.target import TosaBuild

build = TosaBuild.of
