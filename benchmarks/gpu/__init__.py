"""What `make gpu-check` runs. It needs PyTorch, and brings the smaller packages itself."""


class NotRun(Exception):
    """A check lacks something optional."""


class Failed(Exception):
    """A check found something wrong."""


def expect(condition, problem):
    if not condition:
        raise Failed(problem)
