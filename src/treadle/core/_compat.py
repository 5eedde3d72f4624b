"""What the core knows of the frameworks' private names. One that is gone is just not found."""

from types import FrameType

_COMPILERS = {
    ("torch._dynamo.convert_frame", "_compile"),
    ("torch._inductor.compile_fx", "compile_fx_inner"),
    ("jax._src.compiler", "compile_or_get_cached"),
    ("tensorflow.python.eager.polymorphic_function.tracing_compilation", "trace_function"),
}


def is_compiling(frame: FrameType | None) -> bool:
    """Whether the stack that ends in this frame passes through a framework's compiler."""
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _COMPILERS:
            return True
        frame = frame.f_back
    return False
