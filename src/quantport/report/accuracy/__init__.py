"""What rounding costs a model, layer by layer: the error of quantizing."""

from quantport.report.accuracy.advice import advise
from quantport.report.accuracy.labels import labels_in, score
from quantport.report.accuracy.losses import Loss, measure_losses

__all__ = ["Loss", "advise", "labels_in", "measure_losses", "score"]
