"""Norms, variances and the gradient noise scale, computed on the arrays' own device.

How a back end wires in a `Diagnostics`:

1. `state = diagnostics.init(params, accumulating=True)`, where the joined keys of `params` are the
   names in `model.safetensors`. The state is plain dicts of arrays of fixed structure, shapes and
   dtypes, so a compiled step may take it, donate it and return it.
2. In a step of several micro-batches, if `diagnostics.noise_scale`, take the `squared_norm` of each
   one's own mean gradient, without its weight or a loss scale. Gather these and the weights from
   all processes, in order. One of weight 0 is ignored, even if its norm is NaN.
3. Call `update` in every step, with `measure=diagnostics.due(step.number)`, which is static. It
   takes the gradient over all processes, unscaled and unclipped, the weights that train, and the
   optimizer's new state: Optax's as it is, or else `{field: [arrays]}`. Give the optimizer nothing
   that was computed here. Under XLA pass these arguments through `lax.optimization_barrier`, or
   compile this call apart, so that fusion cannot change a weight's bits.
4. When due, take `readings_of` the state, and add `report_readings` of those to `Update.metrics`.
   The run reads them later in one transfer, and leaves them out if the update was skipped.
5. Save the state in `State.rest`, under a key that may be absent or None, and restore it through
   `init`. Keep the options out of `settings()`: they may change between launches.
"""

from treadle.diagnostics.diagnostics import Diagnostics as Diagnostics
from treadle.diagnostics.diagnostics import Readings as Readings
from treadle.diagnostics.diagnostics import checked as checked
from treadle.diagnostics.diagnostics import no_such_field as no_such_field
from treadle.diagnostics.diagnostics import readings_of as readings_of
from treadle.diagnostics.diagnostics import report_readings as report_readings
from treadle.diagnostics.diagnostics import squared_norm

__all__ = ["squared_norm"]
