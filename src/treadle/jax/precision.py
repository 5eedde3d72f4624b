"""Passes in bfloat16, over parameters, statistics, labels and losses that stay in float32.

JAX has no autocast, so the function is traced and its program is rewritten.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun

from treadle.errors import UsageError
from treadle.jax import jaxprs
from treadle.jax.pytrees import JaxArrays

_REARRANGING = {
    "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "pad", "reshape", "rev",
    "sharding_constraint", "slice", "squeeze", "transpose",
}  # fmt: skip
_ANY_TYPE = _REARRANGING | {
    "abs", "add", "clamp", "cumsum", "div", "dynamic_slice", "eq", "exp", "expm1", "gather", "ge",
    "gt", "integer_pow", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg",
    "pow", "reduce_max", "reduce_min", "reduce_sum", "rsqrt", "select_n", "sqrt", "square",
    "stop_gradient", "sub", "tanh",
}  # fmt: skip
_FACTORIZING = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd"}
_HALF, _SINGLE = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)


def checked_precision(given: Any) -> str | None:
    """It is "bf16", or None for the types as they are."""
    name = given if isinstance(given, str | None) else None
    with contextlib.suppress(TypeError):
        name = name or (None if given is None else jnp.dtype(given).name)
    if name in ("bf16", "bfloat16"):
        return "bf16"
    if given is None or name in ("fp32", "float32"):
        return None
    raise UsageError(
        f"precision must be 'bf16' or None, not {given!r}. On JAX there is no loss scaling, which "
        "float16 would need."
    )


def in_bfloat16(fn: Callable[[JaxArrays, Any], Any], params: JaxArrays, batch: Any) -> Any:
    """Traced: `fn(params, batch)`, with its matrix products and convolutions in bfloat16.

    `fn` gets rounded parameters, so that activations are in bfloat16 too. Of the batch, only arrays
    that go straight into products are rounded, which loses nothing more. What follows the last
    products is in float32.
    """
    leaves, structure = jax.tree.flatten(batch)

    def attempt(own: JaxArrays, places: Sequence[int]) -> tuple[jaxprs.Trace, JaxArrays]:
        def call(inputs: JaxArrays) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(places, inputs, strict=True))
            return fn(own, jax.tree.unflatten(structure, given.values()))

        inputs = [leaves[place].astype(jnp.bfloat16) for place in places]
        return jaxprs.trace(call, inputs), inputs

    rounded = [each.astype(jnp.bfloat16) if _is_single(each) else each for each in params]
    # One number for each sample is a label, a weight or a time.
    places = [n for n, a in enumerate(leaves) if _is_single(a) and max(a.shape[1:], default=1) > 1]
    try:
        traced, inputs = attempt(rounded, places)
        jaxpr = traced.jaxpr.jaxpr
        safe = [n for n, v in zip(places, jaxpr.invars, strict=True) if _only_multiplied(jaxpr, v)]
        if safe != places:
            traced, inputs = attempt(rounded, safe)
    except (TypeError, ValueError):
        # Some code cannot mix types, such as a scan's carry or Equinox's BatchNorm. Any other
        # error comes again.
        traced = None
    if traced is None or any(map(_lacks_kernel, traced.jaxpr.eqns)):
        traced, inputs = attempt(params, ())
    return traced.result(jaxpr_as_fun(_rewritten(_with_wide_loss(traced.jaxpr)))(*inputs))


def _is_single(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype == jnp.float32


def _is_product(equation: Any) -> bool:
    """Not one that asks for the highest precision, nor an outer one, as of positions and rates."""
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        if all(equation.invars[0].aval.shape[axis] == 1 for axis in summed):
            return False
    elif equation.primitive.name != "conv_general_dilated":
        return False
    asked = equation.params["precision"]
    usual = asked is None or (isinstance(asked, tuple) and jax.lax.Precision.HIGHEST not in asked)
    return usual and all(v.aval.dtype in (jnp.float32, jnp.bfloat16) for v in equation.invars)


def _has_single(equation: Any) -> bool:
    return any(each.aval.dtype == jnp.float32 for each in equation.invars)


def _lacks_kernel(equation: Any) -> bool:
    """A matrix in bfloat16 can be traced through a factorization, which then does not compile."""
    if equation.primitive.name in _FACTORIZING:
        return _is_half(equation.invars[0].aval)
    return any(_lacks_kernel(each) for body in jaxprs.inner(equation) for each in body.eqns)


def _only_multiplied(jaxpr: Jaxpr, variable: Any) -> bool:
    same = [variable]
    for equation in jaxpr.eqns:
        uses = [n for n, given in enumerate(equation.invars) if any(given is v for v in same)]
        if not uses or _is_product(equation):
            continue
        bodies = [b for b in jaxprs.inner(equation) if len(b.invars) == len(equation.invars)]
        if equation.primitive.name in _REARRANGING:
            same += equation.outvars
        elif not bodies or not all(_only_multiplied(b, b.invars[n]) for b in bodies for n in uses):
            return False
    return not any(result is v for result in jaxpr.outvars for v in same)


def _rewritten(value: Any) -> Any:
    """A program whose products take bfloat16, and whose values all keep their types."""
    if type(value) is tuple:
        return tuple(map(_rewritten, value))
    if isinstance(value, ClosedJaxpr) and value.jaxpr is not value:
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    if not isinstance(value, Jaxpr):
        return value
    equations = []
    for each in value.eqns:
        if _is_product(each) and _has_single(each):
            equations += _rounded_product(each)
        else:
            settings = {name: _rewritten(v) for name, v in each.params.items()}
            equations += _with_wide_sums(each.replace(params=settings))
    return value.replace(eqns=equations)


def _rounded_product(product: Any) -> list[Any]:
    *operands, result = (_like(each, _HALF) for each in (*product.invars, *product.outvars))
    settings = product.params | {"preferred_element_type": _HALF}
    return [
        *(_conversion(product, *pair) for pair in zip(product.invars, operands, strict=True)),
        product.replace(invars=operands, outvars=[result], params=settings),
        _conversion(product, result, product.outvars[0]),
    ]


def _with_wide_sums(equation: Any) -> list[Any]:
    """It reads in float32 what it reads many times: a table's rows, or a loop's weights.

    The gradient is then added up in float32. In bfloat16, a sum stops growing at 256 terms.
    """
    name, operands = equation.primitive.name, list(equation.invars)
    shared = range(_constants(equation) if name == "scan" else name == "gather")
    if not (places := [n for n in shared if _is_half(operands[n].aval)]):
        return [equation]
    for n in places:
        operands[n] = _like(operands[n], _SINGLE)
    before = [_conversion(equation, equation.invars[n], operands[n]) for n in places]
    if name == "gather":
        result = _like(equation.outvars[0], _SINGLE)
        wide = equation.replace(invars=operands, outvars=[result])
        return [*before, wide, _conversion(equation, result, equation.outvars[0])]
    closed = equation.params["jaxpr"]
    old = closed.jaxpr.invars
    arguments = [_like(each, _SINGLE) if n in places else each for n, each in enumerate(old)]
    back = [_conversion(equation, arguments[n], old[n]) for n in places]
    body = closed.jaxpr.replace(invars=arguments, eqns=[*back, *closed.jaxpr.eqns])
    settings = equation.params | {"jaxpr": ClosedJaxpr(body, closed.consts)}
    return [*before, equation.replace(invars=operands, params=settings)]


def _constants(scan: Any) -> int:
    """How many of the first operands are neither carried nor scanned over."""
    body = scan.params["jaxpr"].jaxpr
    whole, carried = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, own, strict=True))
        for outer, own in ((scan.invars, body.invars), (scan.outvars, body.outvars))
    )
    return int(whole - carried)


def _with_wide_loss(closed: Any, multiplied: Sequence[int] = ()) -> Any:
    """A program in which the arithmetic that leads to no product, as a loss's, is in float32.

    `multiplied` are the places of the results that lead to a product outside it.
    """
    needed = {id(closed.jaxpr.outvars[place]) for place in multiplied}
    late, bodies = set(), {}
    for each in reversed(closed.jaxpr.eqns):
        places = [place for place, result in enumerate(each.outvars) if id(result) in needed]
        if not (places or _has_product(each)):
            late.add(id(each))
            continue
        needed.update(map(id, each.invars))
        if each.primitive.name == "jit" and len(places) < len(each.outvars) and _has_product(each):
            bodies[id(each)] = _with_wide_loss(each.params["jaxpr"], places)
    return _widened(closed, late, bodies)


def _has_product(equation: Any) -> bool:
    inside = (each for body in jaxprs.inner(equation) for each in body.eqns)
    return _is_product(equation) or any(map(_has_product, inside))


def _widened(closed: Any, late: Container[int] | None, bodies: Mapping[int, Any]) -> Any:
    """The `late` equations and the results in float32. With None, all and the arguments too.

    Each value also stays in its old type, for what cannot be widened. The compiler drops the rest.
    `bodies` has, for some earlier calls, a program whose results are widened already.
    """
    jaxpr, equations = closed.jaxpr, list[Any]()
    if not jaxpr.eqns:
        return closed
    twins: dict[int, Any] = {}

    def read(old: Any) -> Any:
        if _is_half(old.aval) and id(old) not in twins:
            twins[id(old)] = _like(old, _SINGLE)
            equations.append(_conversion(jaxpr.eqns[0], old, twins[id(old)]))
        return twins.get(id(old), old)

    def made(variables: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        halves = [old for old in variables if _is_half(old.aval)]
        twins.update({id(old): _like(old, _SINGLE) for old in halves})
        back = [_conversion(jaxpr.eqns[0], twins[id(old)], old) for old in halves]
        return [twins.get(id(old), old) for old in variables], back

    arguments, equations = made(jaxpr.invars) if late is None else (jaxpr.invars, [])
    for each in jaxpr.eqns:
        if id(each) in bodies:
            results, back = made(each.outvars)
            settings = each.params | {"jaxpr": bodies[id(each)]}
            equations += [each.replace(outvars=results, params=settings), *back]
            continue
        is_late = late is None or id(each) in late
        each = _without_own_derivative(each) if is_late else each
        is_call = each.primitive.name == "jit" and each.params["jaxpr"].jaxpr.eqns
        if not (is_late and (is_call or each.primitive.name in _ANY_TYPE)):
            equations.append(each)
            continue
        settings = {name: _SINGLE if v is _HALF else v for name, v in each.params.items()}
        if is_call:
            settings["jaxpr"] = _widened(settings["jaxpr"], None, {})
        operands = [*map(read, each.invars)]
        results, back = made(each.outvars)
        equations += [each.replace(invars=operands, outvars=results, params=settings), *back]
    results = [*map(read, jaxpr.outvars)]
    return ClosedJaxpr(
        jaxpr.replace(invars=arguments, eqns=equations, outvars=results), closed.consts
    )


def _without_own_derivative(equation: Any) -> Any:
    """A derivative's rule has fixed types. That of `logsumexp`, in JAX 0.12, can be spared."""
    body: Any = equation.params.get("call_jaxpr")
    is_custom = equation.primitive.name == "custom_jvp_call"
    if not is_custom or "logsumexp" not in body.jaxpr.debug_info.func_name:
        return equation
    (call,) = jax.make_jaxpr(jax.jit(jaxpr_as_fun(body)))(*body.in_avals).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _is_half(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype == _HALF


def _like(variable: Any, dtype: Any) -> Var:
    return Var(variable.aval.update(dtype=dtype, weak_type=False))


def _conversion(beside: Any, source: Any, target: Any) -> Any:
    """An equation that converts, with the source line of the one `beside` it.

    It is in the context of the value's own mesh, since JAX makes explicit axes automatic in places.
    """
    mesh = target.aval.sharding.mesh
    sample = _converting(target.aval.dtype, None if mesh.empty else mesh)
    return beside.replace(
        primitive=sample.primitive,
        params=sample.params,
        effects=sample.effects,
        ctx=beside.ctx if mesh.empty else sample.ctx,
        invars=[source],
        outvars=[target],
    )


@functools.cache
def _converting(dtype: Any, mesh: Any) -> Any:
    with contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh):
        return jax.make_jaxpr(lambda x: x.astype(dtype))(0).eqns[0]
