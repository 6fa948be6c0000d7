"""The Ethos-U targets: TOSA, compiled by Vela into one command stream.

`operator_rules` and `expression_rules` add what an NPU needs to the rewrites of the `tosa` target.
`vela` runs the compiler with a `configuration`; `firmware` and `pte` package its result.
"""

from quantport.targets.ethos_u.target import EthosUBuild

build = EthosUBuild
