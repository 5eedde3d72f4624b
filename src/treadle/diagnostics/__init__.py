"""Norms, variances and the gradient noise scale, computed on the arrays' own device.

How a back end wires them in, given a `Diagnostics`:

1. Start with `state = diagnostics.init(params, accumulating=True)`. `params` is any tree of the
   trainable arrays, whose joined keys are their names in `model.safetensors`. A flat dict by those
   names will do. The state is plain dicts of arrays, and keeps its structure, shapes and dtypes
   from step to step, so a compiled step may take it, donate it and return it.

2. In a step of two or more micro-batches, if `diagnostics.noise_scale`, take
   `squared_norm(gradient)` of each micro-batch's own mean gradient: not yet multiplied by its
   weight, and free of any loss scale. Gather these and the weights from all processes, in the
   micro-batches' order. One of weight 0 is ignored, even if its norm is NaN.

3. In every step, inside the compiled function if there is one:

       state = diagnostics.update(
           state, loss, grads, old, new, optimizer_state,
           measure=due,                       # diagnostics.due(step.number): static, two traces
           micro_batches=(squares, weights),  # from 2, or None
           skipped=skipped,                   # may be traced; the state then stays as it was
       )
       values = readings_of(diagnostics, state) if due else None  # one vector

   `grads` is the step's gradient over all processes, unscaled and before clipping. `old` and `new`
   are the weights that train, not their average. `optimizer_state` is the one after the update:
   Optax's as it is, or else `{field: [arrays]}`. Give the optimizer nothing that was computed
   here, and under XLA pass these arguments through `lax.optimization_barrier` or make this a
   compiled call of its own, so that fusion cannot change a weight's bits.

4. When due, add `report_readings(diagnostics, state, values)` to `Update.metrics`. The run reads
   it later, in one transfer, names its entries `diagnostics/...` (`diagnostics/d/...` under
   `Alternate`), and leaves them out if the update was skipped.

5. Save the state in `State.rest`, under a key that may be absent or None, and keep the options out
   of `settings()`: they may change between launches. Restore with
   `diagnostics.init(params, stored, accumulating=True)`, which takes up whatever still fits.
"""

from treadle.diagnostics.diagnostics import Diagnostics as Diagnostics
from treadle.diagnostics.diagnostics import Readings as Readings
from treadle.diagnostics.diagnostics import checked as checked
from treadle.diagnostics.diagnostics import no_such_field as no_such_field
from treadle.diagnostics.diagnostics import readings_of as readings_of
from treadle.diagnostics.diagnostics import report_readings as report_readings
from treadle.diagnostics.diagnostics import squared_norm

__all__ = ["squared_norm"]
