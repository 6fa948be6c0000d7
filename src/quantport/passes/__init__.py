"""IR to IR. Every pass keeps each output the same, bit for bit."""

from quantport import ir
from quantport.passes.fusion import fold_padding, fold_transposes, fuse_elementwise
from quantport.passes.layout import choose_layouts
from quantport.passes.loops import optimize_loops
from quantport.passes.rewriting import remove_dead_nodes

PASSES = (fold_padding, choose_layouts, fold_transposes, fuse_elementwise)


def optimize(graph: ir.Graph) -> ir.Graph:
    graph = optimize_loops(graph, optimize)
    for run in PASSES:
        graph = remove_dead_nodes(run(remove_dead_nodes(graph)))
        ir.verify(graph)
    return graph
