"""The Ethos-U targets: TOSA, compiled by Vela into one command stream.

`operator_rules` and `expression_rules` add what an NPU needs to the rewrites of the `tosa` target.
`vela` runs the compiler with a `configuration`; `firmware` writes its result as C, and
`pytorch.exporters.ethos_u` as a .pte.
"""

from quantport.targets.ethos_u.target import EthosUBuild

build = EthosUBuild.of
